#include "commit/repository.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/random_id.h"
#include "commit/store_draft.h"
#include "commit/store_upkeep.h"
#include "format/layout.h"
#include "storage/files.h"
#include "storage/lease.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

// The first part of an object's name within `target`.
std::string_view TopOf(std::string_view url, const std::string& target) {
  url.remove_prefix(target.size() + 1);
  return TakeUntil(url, '/');
}

bool HasData(const Survey& survey, const StagedSave& save) {
  return std::ranges::all_of(save.data, [&](const std::string& url) {
    return std::ranges::find(survey.files, url, &ObjectInfo::url) != survey.files.end();
  });
}

// Commits by one conditional write of the marker, which names the save whose files count. Nothing
// that a marker may need is removed until a later marker is in its place.
//
// A save that is alone at its prefix takes a short way, on which it knows the prefix without asking
// again. It leaves that way for the general one at the first surprise.
class StoreTransaction : public Transaction {
 public:
  StoreTransaction(Source& source, ObjectStore& store, const std::string& path, Options options,
                   Drafts* drafts)
      : source_(source),
        store_(store),
        // In place, the directory's lock does the work of a void marker.
        names_{path, NewSaveId(options.fence && !IsLocal(path))},
        directory_(names_.directory()),
        staged_seal_(JoinPath(directory_, kSealFile)),
        options_(std::move(options)),
        draft_(drafts == nullptr ? nullptr : drafts->Add(directory_, names_.is_fenced())) {}

  const std::string& Target() override { return target(); }
  void Begin() override;
  const std::string& directory() const override { return directory_; }
  void MarkComplete() override;
  void Commit() override;
  void End() noexcept override;

 private:
  using Calls = std::vector<std::function<void()>>;

  const std::string& target() const { return names_.target; }
  const StagedSave& own() const { return *SaveWithId(replaced_->saves, names_.id); }

  // Makes the calls in one round trip, or in place one after the other.
  void Together(const Calls& calls) const;
  // Makes them together, and passes the fence. Its error names the cause, and so comes before the
  // others.
  void BesideFence(Calls calls) const;
  Error Removed() const;

  // One stranger's file settles a check, however many more there are.
  std::function<bool(const ObjectInfo&)> IsForeign() const;
  // Throws if the target may not be taken, and otherwise says whether it is vacant.
  bool Judge(const Survey& survey) const;
  // Surveys the target and judges it.
  Survey Check() const;
  // One listing of the target, if that shows no other save, and nothing or what may be replaced.
  std::optional<Survey> Glance() const;

  // These add the writes of the draft's files. Notes must be in the store before their data is
  // sent.
  void AddNotes(Calls& calls);
  void AddStagedCopies(Calls& calls);
  void AddData(Calls& calls);
  // Writes to the fixed names, each on condition that it has what it has among `files`.
  void AddPlacements(const StagedSave& save, std::span<const ObjectInfo> files,
                     std::atomic<bool>& placed, Calls& calls);

  // These two are false if someone else has changed the target meanwhile.
  bool TryToCommitAlone();
  bool TryToCommit();
  std::optional<Survey> AnnounceAlone();
  bool WriteMarker(const std::string& seal, const Survey& survey);
  void ConfirmCommit(const StagedSave& save);
  void FinishFirstCommit(const StagedSave& save);
  void SettleOwn();
  void RemoveReplaced();
  void AddScratchRemoval(const StagedSave& save, Calls& calls);
  void Withdraw();
  void RemoveEarlyFiles();

  Source& source_;
  ObjectStore& store_;
  const StoreScratch names_;
  const std::string directory_;
  const std::string staged_seal_;
  const Options options_;
  const std::shared_ptr<Draft> draft_;  // Null in place.
  Draft::Files kept_;                   // The draft's files, from the commit on.
  std::unique_ptr<Lease> lease_;
  std::optional<Survey> alone_;  // The target at the start, while the save is on the short way.
  std::vector<std::string> sent_data_;  // The URLs of the draft's data files that have been sent.
  bool has_early_files_ = false;        // Some fixed names may have its files without a marker.
  bool in_doubt_ = false;               // The marker has been sent, and may yet arrive.
  std::optional<Survey> replaced_;      // Once committed: the target just before that.
  bool placed_early_ = false;           // The fixed names had its files before the marker came.
  bool finished_ = false;
};

void StoreTransaction::Together(const Calls& calls) const {
  if (!IsLocal(target())) return AllAtOnce(calls);
  for (const std::function<void()>& call : calls) call();
}

void StoreTransaction::BesideFence(Calls calls) const {
  if (names_.is_fenced()) calls.insert(calls.begin(), options_.fence);
  Together(calls);
}

Error StoreTransaction::Removed() const {
  return {Code::kIo, Concat(directory_, " was removed while it was being written, as happens to ",
                            "a save that is silent for too long")};
}

void StoreTransaction::Begin() {
  const auto check_prefix = [&] {
    if (draft_) alone_ = Glance();
    if (!alone_) Check();
  };
  const auto check_object = [&] {
    if (store_.Head(target()))
      throw Error(Code::kAlreadyExists, Concat(target(), " is an object; choose another path"));
  };
  // Access may be limited to what lies below it, and such an object would come to no harm.
  BesideFence({check_prefix, [&] { RefusalOf(check_object); }});
  lease_ = Lease::Create(store_, names_.lock());
}

void StoreTransaction::MarkComplete() {
  if (!draft_) {
    store_.Put(staged_seal_, AsBytes(RandomId()), {});
    return;
  }
  WriteAndClose(*draft_->Create(staged_seal_), AsBytes(RandomId()));
}

std::function<bool(const ObjectInfo&)> StoreTransaction::IsForeign() const {
  if (options_.sole_writer) return nullptr;  // A step's items are not the artifact's own names.
  return [this](const ObjectInfo& object) {
    return !StoreScratch::Of(object.url) && !object.url.ends_with('/') &&
           !options_.artifact->owns(TopOf(object.url, target()));
  };
}

bool StoreTransaction::Judge(const Survey& survey) const {
  std::set<std::string> found;
  std::vector<std::string> files;
  for (const ObjectInfo& file : survey.files) {
    if (!StoreScratch::Of(file.url)) files.push_back(file.url.substr(target().size() + 1));
    // Data files alone are what saves leave that have not committed.
    if (survey.marker || !HasUniqueName(file.url)) found.emplace(TopOf(file.url, target()));
  }
  const std::vector<std::string> names(found.begin(), found.end());
  const bool vacant = (!survey.marker && names.empty()) || survey.hidden() ||
                      (options_.sole_writer && survey.HoldsOnlyRemains(store_));
  if (!vacant) {
    options_.artifact->check_may_replace(source_, target(), names, options_.overwrite);
    CheckNothingIsLost(*options_.artifact, target(), files);
  }
  if (vacant && !options_.sole_writer) CheckNothingIsLost(*options_.artifact, target(), names);
  return vacant;
}

Survey StoreTransaction::Check() const {
  for (;;) {
    Survey survey = Survey::Of(store_, target(), IsForeign());
    try {
      survey.vacant = Judge(survey);
      return survey;
    } catch (const Error& error) {
      if (error.code() != Code::kAlreadyExists || survey.IsCurrent(store_)) throw;
    }
  }
}

std::optional<Survey> StoreTransaction::Glance() const {
  Survey survey = Survey::Listed(store_, target(), IsForeign());
  survey.vacant = survey.files.empty();
  if (!survey.saves.empty()) return std::nullopt;
  if (survey.vacant) return survey;
  if (!survey.marker || options_.sole_writer || options_.fence) return std::nullopt;
  try {
    Judge(survey);
    return survey;
  } catch (const Error&) {
    return std::nullopt;  // Only a survey in order may refuse the save.
  }
}

void StoreTransaction::AddNotes(Calls& calls) {
  for (const auto& file : kept_) {
    if (HasUniqueName(file.first)) calls.emplace_back([&] { store_.Put(file.first, {}, {}); });
  }
}

void StoreTransaction::AddStagedCopies(Calls& calls) {
  for (const auto& file : kept_) {
    if (!HasUniqueName(file.first))
      calls.emplace_back([&] { store_.Put(file.first, AsBytes(file.second), {}); });
  }
}

void StoreTransaction::AddData(Calls& calls) {
  sent_data_.clear();
  for (const auto& file : kept_) {
    if (!HasUniqueName(file.first)) continue;
    sent_data_.push_back(ObjectOf(file.first));
    calls.emplace_back([&] { store_.Put(ObjectOf(file.first), AsBytes(file.second), {}); });
  }
}

void StoreTransaction::AddPlacements(const StagedSave& save, std::span<const ObjectInfo> files,
                                     std::atomic<bool>& placed, Calls& calls) {
  for (const std::string& name : save.documents) {
    const std::string url = JoinPath(target(), name);
    const auto found = std::ranges::find(files, url, &ObjectInfo::url);
    const std::string etag = found == files.end() ? "" : found->etag;
    calls.emplace_back([this, &placed, name, url, etag] {
      const auto kept = kept_.find(JoinPath(directory_, name));
      const bool written =
          kept == kept_.end()
              ? PlaceDocument(store_, names_, name, etag)
              : store_.Put(url, AsBytes(kept->second), {names_.copier(), etag}).written;
      if (!written) placed = false;
    });
  }
}

void StoreTransaction::Commit() {
  if (draft_) kept_ = draft_->Close();
  if (!kept_.contains(staged_seal_)) alone_.reset();
  if (alone_ && !TryToCommitAlone()) {
    alone_.reset();
    BesideFence({[&] { Check(); }});  // A save that has lost sends nothing more.
  }
  if (alone_ && alone_->vacant) return;
  if (!alone_) {
    Calls staging, data;
    AddNotes(staging);
    AddStagedCopies(staging);
    Together(staging);
    AddData(data);
    Together(data);
    for (int attempt = 1; !TryToCommit(); ++attempt) {
      if (attempt == kCommitAttempts) throw SystemError(EBUSY, "replace", target());
    }
  }
  bool removed = true;
  const auto remove_replaced = [&] {
    try {
      RemoveReplaced();
    } catch (const Error&) {
      removed = false;  // Only room is wasted.
    }
  };
  try {
    Together({remove_replaced, [&] { SettleOwn(); }});
  } catch (const Error& error) {
    throw error.In(
        "the checkpoint is committed and tensorkeep restores it, but other programs "
        "cannot until it is saved again or `tensorkeep gc` has run");
  }
  finished_ = removed;
}

// Writes the notes, and the early flag or the staged copies, while it lists the target again. Gives
// that listing with the draft's files in it, or nothing if the target is not as it was at the
// start. Two equal listings do the work of a survey in order.
std::optional<Survey> StoreTransaction::AnnounceAlone() {
  Survey now;
  Calls calls = {[&] { now = Survey::Listed(store_, target(), IsForeign()); }};
  AddNotes(calls);
  if (alone_->vacant) {
    calls.emplace_back([&] { store_.Put(names_.early(), {}, {}); });
  } else {
    AddStagedCopies(calls);
  }
  BesideFence(calls);
  std::erase_if(now.staged, [&](const ObjectInfo& object) { return kept_.contains(object.url); });
  now.saves = StagedSavesAmong(now.staged, target());
  const StagedSave* const save = SaveWithId(now.saves, names_.id);
  std::vector<ObjectInfo> others = now.files;
  if (save != nullptr) {
    std::erase_if(others, [&](const ObjectInfo& file) {
      return std::ranges::binary_search(save->data, file.url);
    });
  }
  if (save == nullptr || now.saves.size() > 1 || !save->lock_age || !HasData(now, *save) ||
      !AreSameObjects(others, alone_->files)) {
    if (alone_->vacant) store_.Delete(names_.early(), "");  // It would hide what has come.
    return std::nullopt;
  }
  for (const auto& [path, contents] : kept_) now.staged.push_back({path});
  now.saves = StagedSavesAmong(now.staged, target());
  return now;
}

bool StoreTransaction::TryToCommitAlone() {
  std::optional<Survey> survey = AnnounceAlone();
  if (!survey) return false;
  std::atomic<bool> placed = true;
  Calls calls;
  AddData(calls);
  // A first checkpoint needs no staged copies, since it is whole before its marker comes.
  has_early_files_ = alone_->vacant;
  if (has_early_files_) AddPlacements(survey->saves[0], {}, placed, calls);
  Together(calls);
  if (!placed) return false;
  // Whoever ends the save after this finds the flag, and no write but the marker is to come.
  if (names_.is_fenced()) {
    BesideFence({[&] {
      if (!store_.Head(names_.lock())) throw Removed();
    }});
  }
  if (!WriteMarker(kept_.at(staged_seal_), *survey)) return false;
  if (alone_->vacant) FinishFirstCommit(survey->saves[0]);
  replaced_ = std::move(survey);
  return true;
}

bool StoreTransaction::TryToCommit() {
  std::string seal;
  Survey survey;
  BesideFence(
      {[&] { survey = Check(); },
       [&] { seal = ReadTextFile(source_, staged_seal_, kMaxMetadataFileBytes).value_or(""); }});
  const StagedSave* const own = SaveWithId(survey.saves, names_.id);
  if (own == nullptr || !own->lock_age || seal.empty() || !HasData(survey, *own)) throw Removed();
  // Should such a save be alive after all, it can no longer commit on top of this one.
  for (StagedSave& save : survey.saves) {
    if (&save != own && save.lock_age && !save.IsLive(store_.lease())) {
      store_.Delete(save.names.lock(), "");
      save.lock_age.reset();
    }
  }
  // With nothing to protect, the marker can be the very last, as other programs expect. These
  // writes replace nothing, so one that comes late does not spoil a rival's checkpoint.
  std::atomic<bool> placed = survey.vacant;
  if (survey.vacant) {
    has_early_files_ = true;
    store_.Put(names_.early(), {}, {});
    Calls calls;
    AddPlacements(*own, {}, placed, calls);
    AllAtOnce(calls);
  }
  // Whoever takes the run over after this finds the flag, and no write but the marker is to come.
  if (options_.fence) options_.fence();
  if (!WriteMarker(seal, survey)) return false;
  // The run's next writer removes the staged marker before it lets another take the place.
  if (options_.fence && !store_.Head(staged_seal_)) ConfirmCommit(*own);
  placed_early_ = placed;
  replaced_ = std::move(survey);
  return true;
}

bool StoreTransaction::WriteMarker(const std::string& seal, const Survey& survey) {
  const std::string url = JoinPath(target(), kSealFile);
  const auto is_ours = [&] { return HeadOrEmpty(store_, url).writer == names_.id; };
  in_doubt_ = true;
  ObjectStore::PutResult result;
  try {
    result = store_.Put(url, AsBytes(seal), {names_.id, survey.marker ? survey.marker->etag : ""});
  } catch (const Error&) {
    if (!is_ours()) throw;
    result.written = true;
  }
  const bool committed = result.written || (result.repeated && is_ours());
  in_doubt_ = false;
  // It may have been committed and replaced already, and then its files are being removed.
  if (!committed && result.repeated)
    throw Error(Code::kAlreadyExists,
                Concat("another save to ", target(), " has overtaken this one"));
  return committed;
}

// A marker that was held up can arrive after the run's next writer has undone the save. Then it
// commits nothing, and this throws.
void StoreTransaction::ConfirmCommit(const StagedSave& save) {
  const Survey now = Survey::Of(store_, target());
  if (now.IsCommitted(save)) {
    const auto is_placed = [&](const std::string& name) {
      return HeadOrEmpty(store_, JoinPath(target(), name)).writer == names_.copier();
    };
    // The marker came first, and that writer has finished the commit.
    if (HasData(now, save) && std::ranges::all_of(save.documents, is_placed)) return;
    if (!names_.is_fenced()) {
      store_.Delete(JoinPath(target(), kSealFile), now.marker.value_or(ObjectInfo()).etag);
    } else if (!now.HoldsOnlyRemains(store_)) {
      VoidMarker(store_, now);  // Otherwise a sweep can tell by itself.
    }
  }
  options_.fence();
  throw Removed();
}

// Removes the scratch of a save that has no staged copies. Whoever undoes a fenced save removes its
// early files before another may take the place, so one of them shows that the marker came in time.
void StoreTransaction::FinishFirstCommit(const StagedSave& save) {
  bool is_confirmed = !names_.is_fenced();
  Calls calls;
  AddScratchRemoval(save, calls);
  // What cannot be removed is left to a sweep.
  for (std::function<void()>& call : calls) call = [call] { FirstFailure().Catch(call); };
  if (!is_confirmed && !save.documents.empty()) {
    calls.emplace_back([&] {
      const std::optional<ObjectInfo> file = store_.Head(JoinPath(target(), save.documents[0]));
      is_confirmed = file && file->writer == names_.copier();
    });
  }
  lease_->Stop();
  Together(calls);
  if (!is_confirmed) ConfirmCommit(save);
  lease_.reset();
}

// Removes all of the scratch that the short way has written, but the staged marker.
void StoreTransaction::AddScratchRemoval(const StagedSave& save, Calls& calls) {
  std::vector<std::string> urls = {names_.lock()};
  if (alone_->vacant) urls.push_back(names_.early());
  for (const std::string& url : save.staged) {
    const bool is_written = !alone_->vacant || !kept_.contains(url) || HasUniqueName(url);
    if (is_written && url != staged_seal_) urls.push_back(url);
  }
  for (const std::string& url : urls) calls.emplace_back([this, url] { store_.Delete(url, ""); });
}

void StoreTransaction::SettleOwn() {
  if (placed_early_) return;
  std::atomic<bool> placed = alone_.has_value();
  Calls calls;
  if (alone_) AddPlacements(own(), replaced_->files, placed, calls);
  Together(calls);
  if (placed) return;
  alone_.reset();
  Settle(store_, target());
}

void StoreTransaction::RemoveReplaced() {
  const Survey& before = *replaced_;
  const std::vector<std::string>& documents = own().documents;
  const auto may_commit = [&](const StagedSave& save) {
    return save.lock_age && !before.IsCommitted(save);
  };
  std::vector<const ObjectInfo*> obsolete;
  for (const ObjectInfo& file : before.files) {
    const std::string name = file.url.substr(target().size() + 1);
    if (name != kSealFile && !before.IsLater(file) && !before.NotedBy(file.url, may_commit) &&
        std::ranges::find(documents, name) == documents.end()) {
      obsolete.push_back(&file);
    }
  }
  SeveralAtOnce(obsolete.size(), [&](size_t i) {
    store_.DeleteReplaced(obsolete[i]->url,
                          HasUniqueName(obsolete[i]->url) ? "" : obsolete[i]->etag);
  });
  for (const StagedSave& save : before.saves) {
    if (!save.lock_age) RemoveSave(store_, save, &own());
  }
}

void StoreTransaction::End() noexcept {
  if (draft_) draft_->Close();
  try {
    // Left to lapse, which is what keeps a sweep away from a marker that is still on its way.
    if (lease_ && !in_doubt_) Withdraw();
  } catch (const std::exception&) {
    in_doubt_ = true;  // A later save or sweep removes the rest.
  }
  lease_.reset();
  kept_.clear();
}

void StoreTransaction::Withdraw() {
  lease_->Stop();
  if (alone_ && finished_) {
    // No earlier save had a write to come, so the copies can go. But if a later save has committed
    // meanwhile, one of this save's writes may have reached a fixed name after that one's.
    store_.Delete(staged_seal_, "");
    std::optional<ObjectInfo> marker;
    Calls calls = {[&] { marker = MarkerOf(store_, target()); }};
    AddScratchRemoval(own(), calls);
    Together(calls);
    if (marker && marker->writer != names_.id) FinishCommit(store_, target(), store_.lease());
    return;
  }
  store_.Delete(names_.lock(), "");
  if (replaced_ && !finished_) return;  // Its scratch stays, and makes a sweep look here.
  // The flag was written beside the listing, and may hide what someone else has put here.
  if (alone_ && alone_->vacant && !has_early_files_) store_.Delete(names_.early(), "");
  // The run's next writer may be at work here, and a sweep spares what that needs.
  if (!replaced_ && names_.is_fenced()) return SweepAfterFailure(store_, target());
  if (!replaced_ && options_.fence) RemoveEarlyFiles();
  // A save that was taken for dead has lost the notes of these.
  if (!replaced_) DeleteObjects(store_, sent_data_);
  Survey now = Survey::WithoutFiles(store_, target());
  const StagedSave* const committed = now.committed();
  for (StagedSave& save : now.saves) {
    const bool is_own = save.names.id == names_.id;
    // A committed save without a staged marker has no more to write, even if it lives.
    const bool is_replaced =
        replaced_ && replaced_->IsCommitted(save) && (!save.lock_age || !save.sealed);
    if (&save == committed || !(is_own || is_replaced)) continue;
    // Early files cannot be removed safely, since a rival may be about to count on them.
    RemoveSave(store_, save, committed, /*keep_flags=*/!now.has_commit());
    save.lock_age.reset();
  }
  DropCopies(store_, now, store_.lease());
}

// In place, the run's next writer may have swept the flag away just before one of these was
// written.
void StoreTransaction::RemoveEarlyFiles() {
  const Survey now = Survey::Of(store_, target());
  if (now.marker) return;
  for (const ObjectInfo& file : now.files) {
    if (HeadOrEmpty(store_, file.url).writer == names_.copier()) store_.Delete(file.url, file.etag);
  }
}

}  // namespace

std::unique_ptr<Transaction> NewStoreTransaction(Source& source, ObjectStore& store,
                                                 std::string path, Transaction::Options options,
                                                 Drafts* drafts) {
  if (options.artifact->file_name.empty())
    return std::make_unique<StoreTransaction>(source, store, path, std::move(options), drafts);
  return NewStoreFileTransaction(source, store, std::move(path), std::move(options));
}

}  // namespace tensorkeep
