#include "commit/disk_scratch.h"

#include <set>

#include "base/error.h"
#include "base/random_id.h"
#include "codec/crc32c.h"
#include "commit/in_place.h"
#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kScratchMark = ".tensorkeep-";
constexpr std::string_view kSwapsSuffix = "swaps";

std::string StemWithoutId(const std::string& target) {
  constexpr size_t kLongestName = 200;  // Leaves room for the rest within 255 bytes.
  std::string name = NameOf(target);
  if (name.size() > kLongestName) name = Hex(Crc32c(AsBytes(name)));
  return JoinPath(ParentOf(target), Concat(".", name, kScratchMark));
}

// The stem of a scratch name, or "" for any other name.
std::string_view StemOf(std::string_view name) {
  const size_t mark = name.rfind(kScratchMark);
  // With no name before the mark, it belongs to a commit in place, and readers may depend on it.
  if (!name.starts_with('.') || mark == 0 || mark == std::string_view::npos) return "";
  std::string_view role = name.substr(mark + kScratchMark.size());
  const std::string_view id = TakeUntil(role, '.');
  if (id.size() != kRandomIdLength || !ParseNumber(id, 16)) return "";
  if (role != "lock" && role != "new" && role != "old" && role != "gone") return "";
  return name.substr(0, mark + kScratchMark.size() + id.size());
}

// Removes the marks of the saves to one target that have no new checkpoint left to swap in, and
// their directory if that is empty then. A mark that stays costs later saves a listing, and nothing
// else.
void ClearSwapMarks(FileSystem& disk, const std::string& stem_without_id) {
  const std::string marks = Concat(stem_without_id, kSwapsSuffix);
  try {
    if (!disk.Stat(marks).exists()) return;
    for (const std::string& id : disk.List(marks)) {
      if (!disk.Stat(Concat(stem_without_id, id, ".new")).exists())
        disk.Remove(JoinPath(marks, id), FileInfo::Kind::kDirectory);
    }
    disk.Remove(marks, FileInfo::Kind::kDirectory);
  } catch (const Error&) {
    return;
  }
}

// Removes what a save has left, if it is dead. A checkpoint that it has displaced goes only if that
// was `target`'s, and `target` has another.
Leftover::State SweepScratch(FileSystem& disk, const DiskScratch& scratch,
                             const std::string& target, bool dry_run, bool is_replaced = false) {
  std::unique_ptr<FileLock> lock;
  if (!dry_run || disk.Stat(scratch.lock()).exists()) {
    try {
      lock = disk.TryLock(scratch.lock());
    } catch (const Error&) {
      return Leftover::State::kUnknown;
    }
    if (!lock) return Leftover::State::kLive;
    if (!lock->enforced() && !is_replaced) {
      if (!scratch.Directories(disk).empty()) return Leftover::State::kUnknown;
      // A lock file alone guards nothing, and TryLock makes one anew for a save that has just
      // ended.
      if (!dry_run) scratch.RemoveLock(disk);
      return Leftover::State::kDead;
    }
  }
  const bool has_displaced = disk.Stat(scratch.displaced()).exists();
  // A displaced checkpoint is its path's only one until another has been committed there.
  if (has_displaced && disk.Stat(scratch.fresh()).exists() &&
      !(scratch.IsFor(disk, target) && HoldsSeal(disk, target))) {
    return Leftover::State::kDisplaced;
  }
  if (dry_run) return Leftover::State::kDead;
  // The dead save's last rename may not be durable, and if power failed now, the directory
  // being emptied could turn out to be the checkpoint again.
  disk.SyncDirectory(ParentOf(target));
  SweepInPlace(disk, target, false);
  scratch.Discard(disk, scratch.fresh());
  if (has_displaced) scratch.Discard(disk, scratch.displaced());
  scratch.RemoveLock(disk);
  return Leftover::State::kDead;
}

}  // namespace

DiskScratch DiskScratch::For(const std::string& target, bool is_fenced) {
  return DiskScratch(StemWithoutId(target) + NewSaveId(is_fenced));
}

bool DiskScratch::is_fenced() const { return IsFencedId(id()); }

std::vector<DiskScratch> DiskScratch::In(FileSystem& disk, const std::string& directory) {
  return Among(disk.List(directory), directory);
}

std::vector<DiskScratch> DiskScratch::Among(const std::vector<std::string>& names,
                                            const std::string& directory) {
  std::set<std::string> stems;
  for (const std::string& name : names) {
    if (const std::string_view stem = StemOf(name); !stem.empty()) stems.emplace(stem);
  }
  std::vector<DiskScratch> all;
  all.reserve(stems.size());
  for (const std::string& stem : stems) all.push_back(DiskScratch(JoinPath(directory, stem)));
  return all;
}

bool DiskScratch::IsFor(FileSystem& disk, const std::string& target) const {
  // Only the file system knows which spellings it takes for one name: `Run` and `run`, perhaps.
  const DiskScratch respelt(StemWithoutId(target) + id());
  return respelt.stem_ == stem_ || disk.Stat(respelt.fresh()).exists();
}

std::string DiskScratch::Target() const {
  const std::string name = NameOf(stem_);
  return JoinPath(ParentOf(stem_),
                  name.substr(1, name.size() - 1 - kScratchMark.size() - kRandomIdLength));
}

std::vector<std::string> DiskScratch::Directories(FileSystem& disk) const {
  std::vector<std::string> paths{fresh(), displaced(), gone()};
  std::erase_if(paths, [&](const std::string& path) { return !disk.Stat(path).exists(); });
  return paths;
}

bool DiskScratch::IsMidSwap(FileSystem& disk) const {
  return disk.Stat(displaced()).exists() && disk.Stat(fresh()).exists();
}

bool DiskScratch::IsIntact(FileSystem& disk) const {
  return !disk.Stat(gone()).exists() && disk.Stat(fresh()).exists();
}

void DiskScratch::Discard(FileSystem& disk, const std::string& directory) const {
  // Should the owner be alive after all (locks that other hosts cannot see), the rename makes its
  // commit fail, where removing file by file could let it publish half a checkpoint.
  RemoveTree(disk, gone());
  if (disk.Stat(directory).kind == FileInfo::Kind::kDirectory &&
      TryToRename(disk, directory, gone()) == Renamed::kRefused) {
    disk.MakeDirectory(gone(), 0777);  // A commit in place looks for it: see IsIntact.
    RemoveTree(disk, directory);
  }
  RemoveTree(disk, gone());
}

void DiskScratch::MarkSwap(FileSystem& disk) const {
  const std::string marks = Concat(stem_without_id(), kSwapsSuffix);
  // Another save may remove the empty directory between the two calls.
  for (int attempt = 1;; ++attempt) {
    try {
      disk.MakeDirectory(marks, 0777);
      disk.MakeDirectory(JoinPath(marks, id()), 0777);
      return;
    } catch (const Error& error) {
      if (error.system_error() == EACCES) return;  // Another user's mark is there, and serves too.
      if (error.system_error() != ENOENT || attempt == 100) throw;
    }
  }
}

bool DiskScratch::AnyHasMarkedSwap(FileSystem& disk, const std::string& target) {
  return disk.Stat(Concat(StemWithoutId(target), kSwapsSuffix)).exists();
}

void DiskScratch::RemoveLock(FileSystem& disk) const {
  ClearSwapMarks(disk, stem_without_id());
  WhileBusy(disk, kBriefWait, [&] { disk.Remove(lock(), FileInfo::Kind::kOther); });
}

std::string FindDisplaced(FileSystem& disk, const std::string& target) {
  for (const DiskScratch& scratch : DiskScratch::In(disk, ParentOf(target))) {
    if (scratch.IsMidSwap(disk) && scratch.IsFor(disk, target)) return scratch.displaced();
  }
  return "";
}

bool PutBackDisplaced(FileSystem& disk, const std::string& target) {
  const std::string displaced = FindDisplaced(disk, target);
  return !displaced.empty() && disk.Rename(displaced, target);
}

bool HoldsSeal(FileSystem& disk, const std::string& directory) {
  return disk.Stat(JoinPath(directory, kSealFile)).exists();
}

bool CrowdedDirectories::SkipsListing(const std::string& directory) {
  const MutexLock lock(mutex_);
  const auto found = saves_to_skip_.find(directory);
  if (found == saves_to_skip_.end()) return false;
  if (--found->second == 0) saves_to_skip_.erase(found);
  return true;
}

bool CrowdedDirectories::NoteListing(const std::string& directory, size_t entries) {
  constexpr size_t kEntriesForEachSave = 100;
  if (entries < kEntriesForEachSave) return false;
  const MutexLock lock(mutex_);
  saves_to_skip_[directory] = entries / kEntriesForEachSave;
  return true;
}

size_t SweepBeside(FileSystem& disk, const std::string& target, bool takes_over) {
  const std::vector<std::string> names = disk.List(ParentOf(target));
  for (const DiskScratch& scratch : DiskScratch::Among(names, ParentOf(target))) {
    try {
      // Its owner may be alive on another host, and a commit in place cannot be made to fail
      // safely.
      if (scratch.Target() != target && IsChangingInPlace(disk, scratch.Target())) continue;
      SweepScratch(disk, scratch, target, false, takes_over && scratch.is_fenced());
    } catch (const Error&) {
      continue;  // Another user's, perhaps. That is no reason to fail this save.
    }
  }
  return names.size();
}

void SweepRun(FileSystem& disk, const std::string& lock_file) {
  for (const DiskScratch& scratch : DiskScratch::In(disk, ParentOf(lock_file))) {
    try {
      SweepInPlace(disk, scratch.Target(), false, scratch.is_fenced());
    } catch (const Error&) {
      continue;  // The step stays whole or absent.
    }
  }
  SweepBeside(disk, lock_file, /*takes_over=*/true);
}

std::vector<Leftover> SweepDirectory(FileSystem& disk, const std::string& directory, bool dry_run) {
  std::vector<Leftover> leftovers;
  for (const DiskScratch& scratch : DiskScratch::In(disk, directory)) {
    Leftover& leftover = leftovers.emplace_back();
    leftover.paths = scratch.Directories(disk);
    if (disk.Stat(scratch.lock()).exists()) leftover.paths.push_back(scratch.lock());
    leftover.state = SweepScratch(disk, scratch, scratch.Target(), dry_run);
  }
  std::ranges::move(SweepInPlace(disk, directory, dry_run), std::back_inserter(leftovers));
  return leftovers;
}

}  // namespace tensorkeep
