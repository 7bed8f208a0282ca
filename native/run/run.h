#pragma once

#include <map>
#include <set>

#include "base/error.h"
#include "base/mutex.h"
#include "commit/foreign_files.h"
#include "commit/repository.h"
#include "run/dedup_index.h"
#include "run/divergence.h"

namespace tensorkeep {

// What may go once a step is durable. Steps go by their paths in the run, oldest first.
struct Pruning {
  std::vector<StepOutline> expired;  // Steps to remove,
  std::vector<std::string> needed;   // provided that these, which were counted on, all exist.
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

// The directory of a training run, open for writing. Thread-safe.
class Run {
 public:
  // Each piece of inherited data is read back once in this many saves.
  static constexpr uint64_t kScrubPeriod = 8;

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

  // The step that the next is compared with. Never null; its path is "" if there is none.
  std::shared_ptr<const LatestStep> latest();
  void SetLatest(LatestStep latest);

  // Whether it must stay because a leaf has not been finite since.
  bool IsLastFinite(const std::string& path);

  // An item as this process last wrote it, or null.
  std::shared_ptr<const DedupIndex> DedupIndexOf(const std::string& item);
  void SetDedupIndex(const std::string& item, std::shared_ptr<const DedupIndex> index);

  // A data file that was found damaged is not handed down any further.
  void MarkCorrupt(const std::string& file);
  bool IsCorrupt(const std::string& file);

  // Whatever is at the path of a save that failed is no step: it is neither counted on nor pruned.
  void SetUnsaved(const std::string& path, bool unsaved);
  bool HoldsStep(const std::string& path);

  // The prunings that wait for the mirror. Null takes a step's away.
  void SetPendingPruning(const std::string& step, std::shared_ptr<const Pruning> pruning);
  // That of the newest step that is committed, or null.
  std::shared_ptr<const Pruning> NewestPruning();

  // Checks the next part of the data that the newest step has inherited, and returns the damage.
  // A store checks its own objects, and charges for reads, so nothing is read there.
  std::vector<Error> Scrub();

  // Takes a step away at once and durably, and then removes its files. It may be absent. Its
  // foreign files are moved into kSetAsideDirectory instead, and the result lists those.
  std::vector<Moved> Remove(const StepOutline& step);

  // Moves whatever is at a path of the run into kSetAsideDirectory, and returns where it is then.
  // "" if nothing is there.
  std::string SetAside(const std::string& path);

 private:
  void Lock() REQUIRES(lock_mutex_);
  bool IsOfLatest(const DedupIndex& index) const REQUIRES(mutex_);
  std::string FreePathAside(const std::string& path);

  Repository& repository_;
  const std::string directory_;
  const RunOptions options_;

  Mutex removal_mutex_;  // The prunings after two saves may go for the same step.

  Mutex lock_mutex_;
  std::shared_ptr<FileLock> lock_ GUARDED_BY(lock_mutex_);
  std::optional<uint64_t> lock_file_id_ GUARDED_BY(lock_mutex_);  // On a disk.

  Mutex mutex_;
  std::shared_ptr<const LatestStep> latest_ GUARDED_BY(mutex_) = std::make_shared<LatestStep>();
  std::map<std::string, std::shared_ptr<const DedupIndex>> dedup_indexes_ GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<const Pruning>> prunings_ GUARDED_BY(mutex_);
  std::set<std::string> corrupt_ GUARDED_BY(mutex_);
  std::set<std::string> unsaved_ GUARDED_BY(mutex_);
  uint64_t scrubs_ GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorkeep
