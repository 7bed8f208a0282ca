#pragma once

#include <map>
#include <string>

#include "base/mutex.h"
#include "base/random_id.h"
#include "commit/repository.h"
#include "storage/file_system.h"

namespace tensorkeep {

// The hidden names that one save uses beside its target: `.<name>.tensorkeep-<random>.<role>`.
class DiskScratch {
 public:
  // New names for a save to `target`.
  static DiskScratch For(const std::string& target, bool is_fenced);

  // The names of all saves, live or dead, that have anything in `directory`.
  static std::vector<DiskScratch> In(FileSystem& disk, const std::string& directory);
  // Finds what In does, from the directory's entries.
  static std::vector<DiskScratch> Among(const std::vector<std::string>& names,
                                        const std::string& directory);

  // A swap by two renames is marked by an entry in `.<name>.tensorkeep-swaps`, so that it can be
  // found without a listing. The mark goes with the lock's file.
  void MarkSwap(FileSystem& disk) const;
  static bool AnyHasMarkedSwap(FileSystem& disk, const std::string& target);

  // Ask only while fresh() exists.
  bool IsFor(FileSystem& disk, const std::string& target) const;

  // The path that is being saved to, unless that had a name too long to repeat.
  std::string Target() const;

  // Whether the save is that of a run's writer: see NewSaveId.
  bool is_fenced() const;

  // Locked for as long as the save lives.
  std::string lock() const { return stem_ + ".lock"; }
  // The checkpoint being written; after an exchange, the one that it replaced.
  std::string fresh() const { return stem_ + ".new"; }
  // Where there is no exchange, the checkpoint that was moved out of the way.
  std::string displaced() const { return stem_ + ".old"; }

  // A directory that is being emptied.
  std::string gone() const { return stem_ + ".gone"; }

  // The directories among fresh(), displaced() and gone() that exist.
  std::vector<std::string> Directories(FileSystem& disk) const;
  // Whether the old checkpoint was moved away and the new one has not taken its place. Until it
  // does, displaced() is the target's checkpoint.
  bool IsMidSwap(FileSystem& disk) const;

  // Whether no sweep has begun to remove fresh().
  bool IsIntact(FileSystem& disk) const;

  // Removes a directory of this save, after a rename that takes all of it away at once.
  void Discard(FileSystem& disk, const std::string& directory) const;

  void RemoveLock(FileSystem& disk) const;

 private:
  explicit DiskScratch(std::string stem) : stem_(std::move(stem)) {}

  std::string id() const { return stem_.substr(stem_.size() - kRandomIdLength); }
  std::string stem_without_id() const { return stem_.substr(0, stem_.size() - kRandomIdLength); }

  std::string stem_;
};

// Only a listing finds what dead saves have left in a directory. So that saves do not slow down as
// it fills, a process lists a large one for its first save there, and then once for as many saves
// as it has hundreds of entries. Thread-safe.
class CrowdedDirectories {
 public:
  bool SkipsListing(const std::string& directory);
  // Returns whether the directory is crowded.
  bool NoteListing(const std::string& directory, size_t entries);

 private:
  Mutex mutex_;
  std::map<std::string, size_t> saves_to_skip_ GUARDED_BY(mutex_);
};

// Where the checkpoint of `target` is while a swap is under way or was cut off, or "".
std::string FindDisplaced(FileSystem& disk, const std::string& target);

// Moves that checkpoint back to `target`, if there is one and the place is free. A save that is
// still in mid-swap then finds the place taken, and starts its swap again.
bool PutBackDisplaced(FileSystem& disk, const std::string& target);

bool HoldsSeal(FileSystem& disk, const std::string& directory);

// Removes what dead saves left beside `target`. What it cannot remove is left for the next save.
// Returns the number of entries that the directory had. Where there are no locks, no save counts as
// dead, except a fenced one for a caller that `takes_over` the run.
size_t SweepBeside(FileSystem& disk, const std::string& target, bool takes_over = false);

// Sweeps a run for the holder of its lock, and also clears up after commits in place of its steps.
void SweepRun(FileSystem& disk, const std::string& lock_file);

// Sweeps for all targets in a directory, with a report. Throws if a removal fails.
std::vector<Leftover> SweepDirectory(FileSystem& disk, const std::string& directory, bool dry_run);

}  // namespace tensorkeep
