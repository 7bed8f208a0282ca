#include "save/publisher.h"

#include "format/layout.h"
#include "storage/files.h"
#include "system/thread.h"

namespace tensorkeep {

void Publisher::Append(const ItemSave::Work& work, Stage& stage) {
  for (const std::function<void()>& part : work) stage.push_back({.run = part});
}

void Publisher::AppendFingerprinting(const Save& save, Stages& stages) {
  Stage reading;
  for (const auto& item : save.items) Append(item->FingerprintStored(), reading);
  if (!reading.empty()) stages.push_back(std::move(reading));
}

void Publisher::SetSource(const Save& save, BankedStep source) {
  source_ = std::move(source);
  for (const auto& item : save.items) item->SetSource(source_);
}

void Publisher::RecordCommit(const Save& save, std::optional<WatchedLeaves> watched) const {
  const SaveRequest& request = save.request;
  save.result.committed = true;
  if (!request.run) return;
  request.run->AddStep({request.path, source_.bank}, std::move(watched));
  for (const auto& item : save.items) {
    item->Committed();
    if (std::optional<Error> damage = item->inherited_damage())
      save.result.inherited_damage = damage;
  }
}

LocalPublisher::LocalPublisher(const Save& save)
    : save_(save),
      transaction_(save.repository.NewTransaction(save.request.path,
                                                  {.overwrite = save.request.overwrite,
                                                   .sole_writer = save.request.run != nullptr,
                                                   .readers = save.request.readers,
                                                   .fence = FenceOf(save.request.run.get())})) {}

Publisher::Stages LocalPublisher::Open() {
  const SaveRequest& request = save_.request;
  if (request.run) SetSource(save_, request.run->SourceOfNextStep(request.staying_step));
  Stages stages = {Do([this] {
    ConfirmLock();
    transaction_->Begin();
    // On a store, each item asks for the files that it may inherit.
    ParallelFor(save_.items.size(), MinParallelCalls(save_.request.path),
                [&](size_t i) { save_.items[i]->Begin(transaction_->directory(), &syncs_); });
  })};
  AppendFingerprinting(save_, stages);
  return stages;
}

Publisher::Stages LocalPublisher::Close() {
  Stage files;
  for (const auto& item : save_.items) {
    Append(item->FinishDataFiles(), files);
    Append(item->WriteMetadata(), files);
  }
  if (save_.repository.sink().uploads_on_close()) return {files, Do([this] { Seal(); })};
  // The directory is hidden, so its files, its seal and its names are synced in one round.
  const Stage syncs = {Task{.run = [this] { syncs_.Drain(); }, .is_sync = true}};
  // Until then the files only go to the cache, and small ones in less time than a thread takes to
  // wake.
  const auto is_small = [](const auto& item) { return item->plan().arrays().size() < 1000; };
  if (!std::ranges::all_of(save_.items, is_small)) return {files, Do([this] { Seal(); }), syncs};
  return {Do([this, files] {
            for (const Task& task : files) task.run();
            Seal();
          }),
          syncs};
}

// A directory that has been removed is made again. On a store, the fence is soon enough.
void LocalPublisher::ConfirmLock() const {
  if (save_.request.run && IsLocal(save_.request.path)) save_.request.run->ConfirmLock();
}

void LocalPublisher::WriteStepDocuments(SealedDirectory& step) {
  constexpr size_t kSearchedSteps = 16;  // For the last one that had a leaf.
  Run& run = *save_.request.run;
  std::vector<ItemFindings> findings;
  for (const auto& item : save_.items) findings.push_back(item->findings());
  watched_ =
      WatchLeaves(save_.repository, run.NewestSteps(kSearchedSteps), run.watched(), findings);
  save_.result.step_notes = Concat("{", ToJsonMembers(watched_), ",\"bank\":", source_.bank,
                                   save_.request.more_step_notes, "}");
  std::vector<Document> documents = save_.request.step_documents;
  documents.push_back({std::string(kStepNotesFile), save_.result.step_notes});
  step.Write(documents);
}

void LocalPublisher::Seal() {
  SaveResult& result = save_.result;
  // An item without a name is the step itself, and its seal covers the step's files too.
  const bool is_plain = !save_.items.empty() && save_.items.back()->name().empty();
  if (save_.request.run && is_plain) WriteStepDocuments(save_.items.back()->directory());
  uint64_t not_written = 0;
  for (const auto& item : save_.items) {
    result.stored_bytes += item->Seal();
    not_written += item->bytes_not_written();
    if (item->base_error()) result.base_error = item->base_error();
  }
  if (save_.request.run && !is_plain) {
    SealedDirectory step(save_.repository.sink(), transaction_->directory(), &syncs_);
    WriteStepDocuments(step);
    result.stored_bytes += step.Seal();
  }
  result.written_bytes = result.stored_bytes - not_written;
}

Publisher::Stages LocalPublisher::Commit() {
  return {Do([this] {
    const std::string& target = transaction_->Target();
    std::vector<std::function<void()>> calls = {[&] { transaction_->Commit(); }};
    for (const auto& item : save_.items) {
      const auto index = [&] { item->BuildDedupIndex(target); };
      // On a store the data files are in their places already, so that can go beside the commit.
      // If it fails, the next step reads this one back.
      if (IsLocal(target) || !save_.request.run) {
        index();
      } else {
        calls.emplace_back([index] { FirstFailure().Catch(index); });
      }
    }
    AllAtOnce(calls);
    RecordCommit(save_, std::move(watched_));
  })};
}

Publisher::Stages LocalPublisher::End(const std::optional<Error>& /*failure*/) {
  return {Do([this] {
    const SaveRequest& request = save_.request;
    save_.items.clear();  // The caller may keep the job for long.
    syncs_.Drop();
    transaction_->End();
    if (!request.run) return;
    request.run->SetUnsaved(request.path, !save_.result.committed);
    // On a store that would be one more round trip to wait for, and is left to the retention job.
    if (IsLocal(request.path)) request.run->PublishChanges();
  })};
}

}  // namespace tensorkeep
