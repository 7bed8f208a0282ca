#pragma once

#include <array>
#include <deque>
#include <map>
#include <set>

#include "base/error.h"
#include "base/mutex.h"
#include "base/random_id.h"
#include "commit/foreign_files.h"
#include "commit/repository.h"
#include "run/dedup_index.h"
#include "run/divergence.h"

namespace tensorkeep {

// The steps that a ranking keeps, and its expired steps, the best first.
struct Ranking {
  std::vector<std::string> best;
  std::vector<std::string> runners_up;
};

// What may go once a step is durable. Steps go by their paths in the run, oldest first.
struct Pruning {
  std::vector<StepOutline> expired;  // Steps to remove,
  std::vector<std::string> needed;   // provided that these, which were counted on, all exist.
  // The number of late metrics that the rules knew of, for each step on which more would count. A
  // step that has more is reported, and stays.
  std::map<std::string, size_t> late_metrics;
  std::vector<Ranking> rankings;
};

// A file or directory that was set aside.
struct Moved {
  std::string from;
  std::string to;
};

struct RunOptions {
  bool is_mirror = false;
  // Another process of a cluster has the lock. This one only remembers what it has written itself.
  bool is_follower = false;
  bool keeps_last_finite = true;
  // No step is pruned or mirrored, so the unused chunks of a linked file cost nothing.
  bool keeps_all = false;
  // The readers of the run's mirror, or of the mirror's run. They limit a directory that is new.
  Readers readers;
};

// Each step is in one of two banks, and links files only from a step of its own bank. So one
// damaged file leaves the steps of the other bank whole.
struct BankedStep {
  std::string path;
  size_t bank = 0;
};

// The directory of a training run, open for writing. Thread-safe.
class Run {
 public:
  static bool HasWriter(Repository& repository, const std::string& directory);

  // Creates the directory, takes its lock, and sweeps up after dead writers. Throws kAlreadyExists
  // if it has a live one.
  Run(Repository& repository, std::string directory, RunOptions options = {});

  // Lets another writer in.
  void Unlock();

  // Throws if another writer has taken over. If the directory has been removed with its lock file,
  // it is created and locked again.
  void ConfirmLock();

  Repository& repository() const { return repository_; }
  const std::string& directory() const { return directory_; }
  const RunOptions& options() const { return options_; }

  // The sound steps, and the watched leaves of the newest. Those are nothing if they are not known.
  void SetSteps(std::span<const BankedStep> steps, std::optional<WatchedLeaves> watched);
  void AddStep(BankedStep step, std::optional<WatchedLeaves> watched);
  std::vector<std::string> NewestSteps(size_t count);  // The newest first.
  std::optional<WatchedLeaves> watched();

  // The bank of the next step, with the step that it may link files from, or "". `staying` is the
  // newest step that is to outlast the next step's pruning, or "" if there is none.
  BankedStep SourceOfNextStep(const std::string& staying);

  // Whether a step has been set or added, and not taken away by this object since.
  bool KnowsStep(const std::string& step);

  size_t BankOf(const std::string& step);
  // The newest step of a bank that is before `step`, or "".
  std::string NewestInBank(size_t bank, const std::string& step);

  // Whether a step must stay, because it is the last before a leaf diverged.
  bool IsLastFinite(const std::string& path);

  // An item as this process last wrote it to a bank, or null.
  std::shared_ptr<const DedupIndex> DedupIndexOf(size_t bank, const std::string& item);
  void SetDedupIndex(size_t bank, const std::string& item, std::shared_ptr<const DedupIndex> index);

  // A data file that was found damaged is not handed down any further.
  void MarkCorrupt(const std::string& file);
  bool IsCorrupt(const std::string& file);

  // Whatever is at the path of a save that failed is no step: it is neither counted on nor pruned.
  void SetUnsaved(const std::string& path, bool unsaved);
  bool HoldsStep(const std::string& path);

  // The prunings that wait for the mirror. Null takes a step's away.
  void SetPendingPruning(const std::string& step, std::shared_ptr<const Pruning> pruning);
  // The pruning of the newest step that is committed, or null.
  std::shared_ptr<const Pruning> NewestPruning();

  // Takes steps away durably and in the order given, and then removes their files. They may be
  // absent. Their foreign files are moved into kSetAsideDirectory instead, and the result lists
  // those.
  std::vector<Moved> Remove(std::span<const StepOutline> steps);

  // Moves whatever is at a path of the run into kSetAsideDirectory, and returns where it is then.
  // "" if nothing is there.
  std::string SetAside(const std::string& path);

  void WriteHistory(std::string_view text);

  // In a large run, writes the names of the latest steps that came or went to kChangesFile, so that
  // a reader need not list the directory. A failure only delays that reader.
  void PublishChanges() noexcept;

  // Has the repository index the steps, if so many have come that this is worth a listing
  // of the run; or with `is_last`, if any have. A failure only slows the next reader down.
  void UpdateIndex(bool is_last = false) noexcept;

 private:
  void Lock() REQUIRES(lock_mutex_);
  uint64_t NewestNumber() const REQUIRES(mutex_);
  void NoteChange(const std::string& path) REQUIRES(mutex_);
  void Forget(const std::string& path);
  std::string FreePathAside(const std::string& path);

  Repository& repository_;
  const std::string directory_;
  const RunOptions options_;

  Mutex removal_mutex_;  // The prunings after two saves may go for the same step.

  Mutex lock_mutex_;
  std::shared_ptr<FileLock> lock_ GUARDED_BY(lock_mutex_);
  std::optional<uint64_t> lock_file_id_ GUARDED_BY(lock_mutex_);  // On a disk.

  Mutex publishing_mutex_;  // Taken before `mutex_`.
  const std::string writer_id_ = RandomId();
  uint64_t published_changes_ GUARDED_BY(publishing_mutex_) = 0;

  Mutex mutex_;
  std::map<uint64_t, BankedStep> steps_ GUARDED_BY(mutex_);
  std::optional<WatchedLeaves> watched_ GUARDED_BY(mutex_);
  // The step before those that this process has saved with a leaf that has diverged.
  std::optional<uint64_t> last_undiverged_ GUARDED_BY(mutex_);
  std::array<std::map<std::string, std::shared_ptr<const DedupIndex>>, 2> dedup_indexes_
      GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<const Pruning>> prunings_ GUARDED_BY(mutex_);
  std::set<std::string> corrupt_ GUARDED_BY(mutex_);
  std::set<std::string> unsaved_ GUARDED_BY(mutex_);
  std::deque<std::string> latest_changes_ GUARDED_BY(mutex_);
  uint64_t change_count_ GUARDED_BY(mutex_) = 0;
  uint64_t unindexed_steps_ GUARDED_BY(mutex_) = 0;
};

// The fence for Transaction::Options. The run may be null, and must outlive the result.
inline std::function<void()> FenceOf(Run* run) {
  return run == nullptr ? std::function<void()>() : [run] { run->ConfirmLock(); };
}

}  // namespace tensorkeep
