#pragma once

#include <map>
#include <set>

#include "base/error.h"
#include "base/mutex.h"
#include "commit/repository.h"
#include "run/dedup_index.h"

namespace tensorkeep {

// The directory of a training run, open for writing. Thread-safe.
class Run {
 public:
  // Each piece of inherited data is read back once in this many saves.
  static constexpr uint64_t kScrubPeriod = 8;

  // Creates the directory, takes its lock, and sweeps up after dead writers. Throws kAlreadyExists
  // if it has a live one.
  Run(Repository& repository, const std::string& directory);

  // Lets another writer in.
  void Unlock();

  // Throws if another writer has taken over.
  void ConfirmLock();

  Repository& repository() const { return repository_; }
  const std::string& directory() const { return directory_; }

  // An item as it was last committed, or null.
  std::shared_ptr<const DedupIndex> DedupIndexOf(const std::string& item);
  void SetDedupIndex(const std::string& item, std::shared_ptr<const DedupIndex> index);

  // A data file that was found damaged is not handed down any further.
  void MarkCorrupt(const std::string& file);
  bool IsCorrupt(const std::string& file);

  // Whatever is at the path of a save that failed is no step: it is neither counted on nor pruned.
  void SetUnsaved(const std::string& path, bool unsaved);
  bool HoldsStep(const std::string& path);

  // Checks the next part of the data that the newest step has inherited, and returns the damage.
  std::vector<Error> Scrub();

  // Takes a directory of the run away in one durable step, and then empties it. It may be absent.
  void Remove(const std::string& path);

 private:
  Repository& repository_;
  const std::string directory_;
  Mutex mutex_;
  std::shared_ptr<FileLock> lock_ GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<const DedupIndex>> dedup_indexes_ GUARDED_BY(mutex_);
  std::set<std::string> corrupt_ GUARDED_BY(mutex_);
  std::set<std::string> unsaved_ GUARDED_BY(mutex_);
  uint64_t scrubs_ GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorkeep
