#pragma once

#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "run/dedup_index.h"

namespace tensorkeep {

// The directory of a training run, open for writing. Thread-safe.
class Run {
 public:
  // Each piece of inherited data is read back once in this many saves.
  static constexpr uint64_t kScrubPeriod = 8;

  // Creates the directory, takes its lock, and sweeps up after dead writers. Throws kAlreadyExists
  // if it has a live one.
  Run(Storage& storage, const std::string& directory);

  // Lets another writer in.
  void Unlock();

  // Throws if another writer has taken over.
  void ConfirmLock();

  Storage& storage() const { return storage_; }
  const std::string& directory() const { return directory_; }

  // An item as it was last committed, or null.
  std::shared_ptr<const DedupIndex> DedupIndexOf(const std::string& item);
  void SetDedupIndex(const std::string& item, std::shared_ptr<const DedupIndex> ancestor);

  // A data file that was found damaged is not handed down any further.
  void MarkCorrupt(const std::string& file);
  bool IsCorrupt(const std::string& file);

  // Whatever is at the path of a save that failed is no step: it is neither counted on nor pruned.
  void SetUnsaved(const std::string& path, bool unsaved);
  bool HoldsStep(const std::string& path);

  // Checks the next share of the data that the newest step has inherited, and returns the damage.
  std::vector<Error> Scrub();

  // Takes a directory of the run away in one durable step, and then empties it. It may be absent.
  void Remove(const std::string& path);

 private:
  Storage& storage_;
  const std::string directory_;
  std::mutex mutex_;  // Guards all below.
  std::shared_ptr<FileLock> lock_;
  std::map<std::string, std::shared_ptr<const DedupIndex>> dedup_indexes_;
  std::set<std::string> corrupt_;
  std::set<std::string> unsaved_;
  uint64_t scrubs_ = 0;
};

// What is done once a step is durable.
struct Aftercare {
  std::vector<std::string> expired;  // Paths to remove,
  std::vector<std::string> needed;   // provided that these, which were counted on, all exist.
};

struct RetentionResult {
  std::vector<std::string> removed;  // Of the expired: those that are gone now.
  std::vector<std::string> missing;  // Of the needed.
  std::vector<Error> damage;
};

// Scrubs, and unless that finds damage, prunes.
RetentionResult TakeCare(Run& run, const Aftercare& aftercare);

}  // namespace tensorkeep
