#include "run/retention_job.h"

#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {

RetentionJob::RetentionJob(RetentionRequest request) : request_(std::move(request)) {
  order.storage = StorageNameOf((request_.mirror ? request_.mirror : request_.run)->directory());
  if (!request_.mirror) return;
  order.bytes = UINT64_MAX;  // Not known before the step is listed, and perhaps very many.
  // Pruning counts on the copies of earlier steps.
  order.series = {Concat("mirror ", request_.mirror->directory())};
}

std::optional<Task> RetentionJob::Next(Lane lane) {
  // Few, so that the copy leaves the disk and the cores to the saves.
  constexpr size_t kFilesAtOnce = 2;
  if (lane != Lane::kIo || phase_ == Phase::kDone) return std::nullopt;
  const bool gives_up = failed() || predecessor_failed();
  if (!gives_up && !uncopied_.empty() && running() < kFilesAtOnce) return CopyTask();
  if (running() > 0) return std::nullopt;
  if (gives_up || !request_.mirror || phase_ == Phase::kEnd) {
    phase_ = Phase::kDone;
    return Task{.run = [this, gives_up] {
      if (transaction_) transaction_->End();
      try {
        if (!gives_up) Prune();
      } catch (const Error& error) {
        result_.prune_error = error;
      }
    }};
  }
  if (phase_ == Phase::kCopy) {
    phase_ = Phase::kEnd;
    return Task{.run = [this] { CommitCopy(); }};
  }
  phase_ = Phase::kCopy;
  const auto names = std::make_shared<std::vector<std::string>>();
  return Task{.run = [this, names] { *names = BeginCopy(); },
              .finish = [this, names]() REQUIRES(engine_lock) { uncopied_.swap(*names); }};
}

Task RetentionJob::CopyTask() {
  const size_t wanted = request_.mirror->repository().sink().write_buffer_bytes();
  const auto buffer = std::make_shared<MutableBytes>();
  // Not from the transfer memory, without which saves cannot go on.
  if (wanted > 0) *buffer = staging().TryTake(wanted).value_or(MutableBytes());
  const std::string name = std::move(uncopied_.back());
  uncopied_.pop_back();
  return {.run = [this, name, buffer] { Copy(name, *buffer); },
          .finish = [this, buffer]() REQUIRES(engine_lock) { staging().Give(*buffer); }};
}

std::string RetentionJob::InMirror(const std::string& step) const {
  return JoinPath(request_.mirror->directory(), NameOf(step));
}

// Gives the names of the files to copy: none if an earlier try has succeeded after all.
std::vector<std::string> RetentionJob::BeginCopy() {
  request_.mirror->ConfirmLock();
  const StepFiles step = request_.run->repository().ReadStep(request_.step);
  if (!step.is_step) throw Error(Code::kNotFound, Concat(request_.step, " is gone"));
  if (step.damage) throw Corrupt(request_.step, " is damaged: ", step.damage->what());
  Repository& mirror = request_.mirror->repository();
  const std::string copy = InMirror(request_.step);
  // A step's metadata has the times of its save to the nanosecond, so equal texts mean the same
  // save.
  if (mirror.HoldsStep(copy) && mirror.ReadStep(copy).step_text == step.step_text) return {};
  transaction_ = mirror.NewTransaction(copy, {.sole_writer = true});
  transaction_->Begin();
  std::vector<std::string> names;
  ListFiles("", names);
  // Orbax leaves the seal out on a disk.
  if (std::ranges::find(names, kSealFile) == names.end()) transaction_->MarkComplete();
  return names;
}

void RetentionJob::ListFiles(const std::string& directory, std::vector<std::string>& names) {
  Source& source = request_.run->repository();
  directories_.push_back(JoinPath(transaction_->directory(), directory));
  for (const std::string& entry : source.List(JoinPath(request_.step, directory))) {
    const std::string name = directory.empty() ? entry : JoinPath(directory, entry);
    if (source.Stat(JoinPath(request_.step, name)).kind != FileInfo::Kind::kDirectory) {
      names.push_back(name);
      continue;
    }
    request_.mirror->repository().sink().MakeDirectory(JoinPath(transaction_->directory(), name),
                                                       0777);
    ListFiles(name, names);
  }
}

void RetentionJob::Copy(const std::string& name, MutableBytes buffer) const {
  const std::string path = JoinPath(request_.step, name);
  const std::unique_ptr<File> from = request_.run->repository().Open(path, Caching::kDirect);
  if (!from) throw Error(Code::kNotFound, Concat(path, " is gone, or is not a file"));
  const std::unique_ptr<File> to = request_.mirror->repository().sink().Create(
      JoinPath(transaction_->directory(), name), Caching::kCached);
  to->UseBuffer(buffer);
  CopyDurably(*from, from->size(), *to, path);
}

void RetentionJob::CommitCopy() {
  for (const std::string& directory : directories_)
    request_.mirror->repository().sink().SyncDirectory(directory);
  if (transaction_) transaction_->Commit();
  result_.mirrored = true;
}

void RetentionJob::Prune() {
  Run& run = *request_.run;
  Run* const mirror = request_.mirror.get();
  run.ConfirmLock();
  result_.damage = run.Scrub();
  bool may_prune = result_.damage.empty();
  for (const std::string& step : request_.needed) {
    if (mirror != nullptr ? mirror->HoldsStep(InMirror(step)) : run.HoldsStep(step)) continue;
    may_prune = false;
    if (!run.HoldsStep(step)) result_.missing.push_back(step);
  }
  if (!may_prune) return;
  for (const std::string& step : request_.expired) {
    const bool is_local = run.HoldsStep(step);
    const bool is_mirrored = mirror != nullptr && mirror->HoldsStep(InMirror(step));
    if (mirror != nullptr && is_local && !is_mirrored) continue;
    // In this order, or a crash in between would have the step copied again.
    try {
      if (is_local) run.Remove(step);
      if (is_mirrored) mirror->Remove(InMirror(step));
    } catch (const Error& error) {
      if (!IsHeldOpen(error)) throw;
      continue;  // On Windows, a step that is being read stays whole until a later pruning.
    }
    result_.removed.push_back(step);
  }
}

}  // namespace tensorkeep
