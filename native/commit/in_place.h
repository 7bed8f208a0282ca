#pragma once

#include "commit/disk_scratch.h"

// Some directories cannot be renamed: a mount point, one in a lower layer of an image, any on
// gcsfuse or Mountpoint. Their contents are changed in place, and committed by a marker, with the
// very code that does so on a store. One process at a time does that, under a lock in the
// directory, and it first finishes or undoes what a dead one has left.
namespace tensorkeep {

// Gives `target` the scratch's fresh files, which are durable and may be gone afterwards.
// `is_complete` is Transaction::MarkComplete, for a directory that has no seal.
void CommitInPlace(FileSystem& disk, const DiskScratch& scratch, const std::string& target,
                   const Transaction::Options& options, bool is_complete);

// Takes a checkpoint away at once and durably, and then removes its files and its directory.
void RemoveInPlace(FileSystem& disk, const std::string& target);

// Whether the directory is being changed, or was when its writer died.
bool IsChangingInPlace(FileSystem& disk, const std::string& target);

// Whether a directory's names were listed during such a change, which may have ended since.
bool ShowsChangeInPlace(std::span<const std::string> names);

// Waits for a live writer, or clears up after a dead one.
void FinishInPlace(FileSystem& disk, const std::string& target);

// Clears up after a dead writer without waiting, and reports. The directory goes too, if that
// leaves it empty. Where there are no locks it does nothing, unless the writer `is_replaced` as
// that of its run.
std::vector<Leftover> SweepInPlace(FileSystem& disk, const std::string& target, bool dry_run,
                                   bool is_replaced = false);

// Where the committed files of a directory that is changing are, or "" if there are none.
std::string LocateInPlace(FileSystem& disk, const std::string& target);

}  // namespace tensorkeep
