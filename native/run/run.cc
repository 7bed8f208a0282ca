#include "run/run.h"

#include <algorithm>

#include "commit/store_index.h"
#include "format/layout.h"
#include "format/notices.h"
#include "run/step_copy.h"
#include "storage/files.h"

namespace tensorkeep {

namespace {

// It is never removed: the lock on it, which ends with its process, is what counts.
std::string LockFileOf(const std::string& directory) {
  return JoinPath(directory, ".tensorkeep-writer");
}

bool HasDiverged(const std::optional<WatchedLeaves>& leaves) {
  return leaves && std::ranges::any_of(*leaves, [](const auto& leaf) {
           return leaf.second.last_good && !leaf.second.is_absent;
         });
}

}  // namespace

bool Run::HasWriter(Repository& repository, const std::string& directory) {
  return repository.IsRunLocked(LockFileOf(directory));
}

Run::Run(Repository& repository, std::string directory, RunOptions options)
    : repository_(repository), directory_(std::move(directory)), options_(options) {
  const MutexLock lock(lock_mutex_);
  if (!options.is_follower) Lock();
}

void Run::Lock() {
  if (!options_.readers.is_everyone()) repository_.MakeDirectoryFor(options_.readers, directory_);
  std::unique_ptr<FileLock> taken = repository_.LockRun(LockFileOf(directory_));
  if (!taken) {
    throw Error(Code::kAlreadyExists,
                "another CheckpointManager is writing to it; close that one, or open it with "
                "{ readOnly: true }");
  }
  lock_ = std::move(taken);
  if (IsLocal(directory_) && lock_->enforced())
    lock_file_id_ = repository_.Stat(LockFileOf(directory_)).id;
}

void Run::Unlock() {
  MutexLock lock(lock_mutex_);
  const std::shared_ptr<FileLock> held = std::move(lock_);
  lock.Unlock();
  if (!held) return;
  held->Release();
  UpdateIndex(/*is_last=*/true);
}

void Run::ConfirmLock() {
  MutexLock lock(lock_mutex_);
  if (lock_ && lock_file_id_) {
    const FileInfo now = repository_.Stat(LockFileOf(directory_));
    if (now.exists() && now.id == lock_file_id_) return;
    // A mirror's volume may come and go. In the run itself, this writer must not prune the steps of
    // another, even of one that has ended.
    if (now.exists() && !options_.is_mirror) {
      throw Error(Code::kAlreadyExists,
                  Concat(directory_, " was removed or replaced, and another CheckpointManager has ",
                         "opened it since; close this one"));
    }
    Lock();
  }
  const std::shared_ptr<FileLock> held = lock_;
  lock.Unlock();
  if (held) held->Confirm();
}

uint64_t Run::NewestNumber() const { return steps_.empty() ? 0 : steps_.rbegin()->first; }

void Run::SetSteps(std::span<const BankedStep> steps, std::optional<WatchedLeaves> watched) {
  const MutexLock lock(mutex_);
  steps_.clear();
  for (const BankedStep& step : steps) steps_[StepNumberOf(step.path)] = step;
  watched_ = std::move(watched);
  last_undiverged_.reset();
  // After a rewind, an index may be that of a step whose number is going to be saved again.
  for (auto& indexes : dedup_indexes_) {
    std::erase_if(indexes, [&](const auto& index) REQUIRES(mutex_) {
      return !index.second || !steps_.contains(index.second->step);
    });
  }
}

void Run::AddStep(BankedStep step, std::optional<WatchedLeaves> watched) {
  const MutexLock lock(mutex_);
  NoteChange(step.path);
  ++unindexed_steps_;
  const uint64_t number = StepNumberOf(step.path);
  if (!HasDiverged(watched)) last_undiverged_.reset();
  if (HasDiverged(watched) && !HasDiverged(watched_)) last_undiverged_ = NewestNumber();
  if (options_.is_follower) steps_.clear();  // A follower does not hear of removals.
  steps_[number] = std::move(step);
  watched_ = std::move(watched);
}

void Run::Forget(const std::string& path) {
  const MutexLock lock(mutex_);
  NoteChange(path);
  const auto step = steps_.find(StepNumberOf(path));
  if (step != steps_.end() && step->second.path == path) steps_.erase(step);
}

std::vector<std::string> Run::NewestSteps(size_t count) {
  const MutexLock lock(mutex_);
  std::vector<std::string> paths;
  for (auto step = steps_.rbegin(); step != steps_.rend() && paths.size() < count; ++step)
    paths.push_back(step->second.path);
  return paths;
}

std::optional<WatchedLeaves> Run::watched() {
  const MutexLock lock(mutex_);
  return watched_;
}

BankedStep Run::SourceOfNextStep(const std::string& staying) {
  const MutexLock lock(mutex_);
  if (steps_.empty()) return {};
  const BankedStep& newest = steps_.rbegin()->second;
  // A store copies, so its steps have no file in common.
  if (staying.empty() || repository_.sink().copies_remotely()) return newest;
  // If the step that was to stay has failed, nothing is pruned.
  const auto stays = steps_.find(StepNumberOf(staying));
  const size_t bank = 1 - (stays == steps_.end() ? newest : stays->second).bank;
  const auto source = std::find_if(steps_.rbegin(), steps_.rend(),
                                   [&](const auto& step) { return step.second.bank == bank; });
  return {source == steps_.rend() ? "" : source->second.path, bank};
}

bool Run::KnowsStep(const std::string& step) {
  const MutexLock lock(mutex_);
  return steps_.contains(StepNumberOf(step));
}

size_t Run::BankOf(const std::string& step) {
  const MutexLock lock(mutex_);
  const auto found = steps_.find(StepNumberOf(step));
  return found == steps_.end() ? 0 : found->second.bank;
}

std::string Run::NewestInBank(size_t bank, const std::string& step) {
  const MutexLock lock(mutex_);
  const auto found =
      std::find_if(std::make_reverse_iterator(steps_.lower_bound(StepNumberOf(step))),
                   steps_.rend(), [&](const auto& other) { return other.second.bank == bank; });
  return found == steps_.rend() ? "" : found->second.path;
}

bool Run::IsLastFinite(const std::string& path) {
  const uint64_t number = StepNumberOf(path);
  const MutexLock lock(mutex_);
  const auto is_its_last = [&](const auto& leaf) { return leaf.second.last_good == number; };
  return options_.keeps_last_finite &&
         (last_undiverged_ == number || (watched_ && std::ranges::any_of(*watched_, is_its_last)));
}

std::shared_ptr<const DedupIndex> Run::DedupIndexOf(size_t bank, const std::string& item) {
  const MutexLock lock(mutex_);
  const auto found = dedup_indexes_.at(bank).find(item);
  return found == dedup_indexes_.at(bank).end() ? nullptr : found->second;
}

void Run::SetDedupIndex(size_t bank, const std::string& item,
                        std::shared_ptr<const DedupIndex> index) {
  const MutexLock lock(mutex_);
  dedup_indexes_.at(bank)[item].swap(index);
}

void Run::MarkCorrupt(const std::string& file) {
  const MutexLock lock(mutex_);
  corrupt_.insert(file);
}

bool Run::IsCorrupt(const std::string& file) {
  const MutexLock lock(mutex_);
  return corrupt_.contains(file);
}

void Run::SetUnsaved(const std::string& path, bool unsaved) {
  const MutexLock lock(mutex_);
  unsaved_.erase(path);
  if (unsaved) unsaved_.insert(path);
}

bool Run::HoldsStep(const std::string& path) {
  const bool exists = repository_.HoldsStep(path);
  const MutexLock lock(mutex_);
  return exists && !unsaved_.contains(path);
}

void Run::SetPendingPruning(const std::string& step, std::shared_ptr<const Pruning> pruning) {
  const MutexLock lock(mutex_);
  prunings_.erase(StepNumberOf(step));
  if (pruning) prunings_.emplace(StepNumberOf(step), std::move(pruning));
}

std::shared_ptr<const Pruning> Run::NewestPruning() {
  const MutexLock lock(mutex_);
  const auto later = prunings_.upper_bound(NewestNumber());
  return later == prunings_.begin() ? nullptr : std::prev(later)->second;
}

std::vector<Moved> Run::Remove(std::span<const StepOutline> steps) {
  const MutexLock one_at_a_time(removal_mutex_);
  ConfirmLock();
  std::vector<Moved> set_aside;
  Mutex moving;
  const auto rescue = [&](size_t i, const std::string& directory) {
    const StepOutline& step = steps[i];
    const std::vector<std::string> names =
        ListForeignFiles(repository_, {directory, step.trees, step.files});
    if (names.empty()) return;
    const MutexLock lock(moving);
    const std::string target = FreePathAside(step.path);
    MoveForeignFiles(repository_, directory, names, target);
    for (const std::string& name : names)
      set_aside.push_back({JoinPath(step.path, name), JoinPath(target, name)});
  };
  // The first look comes while the step is whole, since a sweep empties what a crash leaves of it.
  // The second finds files that came in between.
  SeveralAtOnce(steps.size(), [&](size_t i) { rescue(i, steps[i].path); });
  std::vector<std::string> paths;
  for (const StepOutline& step : steps) paths.push_back(step.path);
  repository_.RemoveSteps(paths, rescue);
  for (const std::string& path : paths) Forget(path);
  return set_aside;
}

std::string Run::SetAside(const std::string& path) {
  ConfirmLock();
  if (!repository_.Stat(path).exists()) return "";
  std::string target = FreePathAside(path);
  if (!repository_.RenameStep(path, target)) {
    StepCopy copy({repository_, path}, {repository_, target});
    try {
      for (const std::string& name : copy.Begin()) copy.CopyFile(name, {});
      copy.Commit();
    } catch (const Error&) {
      copy.End();
      throw;
    }
    copy.End();
    if (repository_.Stat(path).kind == FileInfo::Kind::kOther)
      repository_.sink().Remove(path, FileInfo::Kind::kOther);  // A step of one object.
    repository_.RemoveSteps({&path, 1}, nullptr);
  }
  Forget(path);
  return target;
}

void Run::WriteHistory(std::string_view text) {
  ConfirmLock();
  repository_.ReplaceFile(JoinPath(directory_, kHistoryFile), AsBytes(EncodeNotice(text)), true);
}

void Run::NoteChange(const std::string& path) {
  constexpr size_t kMostChanges = 64;
  ++change_count_;
  latest_changes_.push_back(NameOf(path));
  if (latest_changes_.size() > kMostChanges) latest_changes_.pop_front();
}

void Run::PublishChanges() noexcept try {
  constexpr size_t kFewSteps = 100;
  const MutexLock publishing(publishing_mutex_);
  MutexLock lock(mutex_);
  if (steps_.size() < kFewSteps || published_changes_ == change_count_) return;
  published_changes_ = change_count_;
  std::string text = Concat(writer_id_, "/", change_count_);
  for (const std::string& name : latest_changes_) text += "/" + name;
  lock.Unlock();
  repository_.ReplaceFile(JoinPath(directory_, kChangesFile), AsBytes(EncodeNotice(text)), false);
} catch (const std::exception&) {
  return;
}

void Run::UpdateIndex(bool is_last) noexcept try {
  // A listing grows with the run, and so does the interval.
  constexpr size_t kInterval = 16;
  MutexLock lock(mutex_);
  const size_t steps = steps_.size();
  const size_t due = is_last ? 1 : std::max(kInterval, steps / kInterval);
  if (steps < kLeastIndexedSteps || unindexed_steps_ < due) return;
  unindexed_steps_ = 0;
  lock.Unlock();
  repository_.IndexRun(directory_, steps);
} catch (const std::exception&) {
  return;
}

std::string Run::FreePathAside(const std::string& path) {
  const std::string first = JoinPath(JoinPath(directory_, kSetAsideDirectory), NameOf(path));
  std::string target = first;
  for (int n = 2; repository_.Stat(target).exists(); ++n) target = Concat(first, ".", n);
  return target;
}

}  // namespace tensorkeep
