#include "checkpoint/scratch.h"

#include <set>

#include "base/error.h"
#include "base/random_id.h"
#include "codec/crc32c.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kMark = ".tensorkeep-";

std::string StemWithoutId(const std::string& target) {
  constexpr size_t kLongestName = 200;  // Leaves room for the rest within 255 bytes.
  std::string name = NameOf(target);
  if (name.size() > kLongestName) name = Hex(Crc32c(AsBytes(name)));
  return JoinPath(ParentOf(target), Concat(".", name, kMark));
}

// The stem of a scratch name, or "" for any other name.
std::string_view StemOf(std::string_view name) {
  const size_t mark = name.rfind(kMark);
  if (!name.starts_with('.') || mark == std::string_view::npos) return "";
  std::string_view role = name.substr(mark + kMark.size());
  const std::string_view id = TakeUntil(role, '.');
  if (id.size() != kRandomIdLength || !ParseNumber(id, 16)) return "";
  if (role != "lock" && role != "new" && role != "old" && role != "gone") return "";
  return name.substr(0, mark + kMark.size() + id.size());
}

}  // namespace

Scratch Scratch::For(const std::string& target) {
  return Scratch(StemWithoutId(target) + RandomId());
}

std::vector<Scratch> Scratch::In(Storage& storage, const std::string& directory) {
  std::set<std::string> stems;
  for (const std::string& name : storage.List(directory)) {
    if (const std::string_view stem = StemOf(name); !stem.empty()) stems.emplace(stem);
  }
  std::vector<Scratch> all;
  all.reserve(stems.size());
  for (const std::string& stem : stems) all.push_back(Scratch(JoinPath(directory, stem)));
  return all;
}

bool Scratch::IsFor(const std::string& target) const {
  return stem_.substr(0, stem_.size() - kRandomIdLength) == StemWithoutId(target);
}

bool Scratch::IsMidSwap(Storage& storage) const {
  return storage.Stat(displaced()).exists() && storage.Stat(fresh()).exists();
}

void Scratch::Discard(Storage& storage, const std::string& directory) const {
  // Should the owner be alive after all (locks that other hosts cannot see), the rename makes its
  // commit fail, where removing file by file could let it publish half a checkpoint.
  const std::string gone = stem_ + ".gone";
  RemoveTree(storage, gone);
  if (storage.Stat(directory).kind == FileInfo::Kind::kDirectory) storage.Rename(directory, gone);
  RemoveTree(storage, gone);
}

void Scratch::Remove(Storage& storage) const {
  Discard(storage, fresh());
  Discard(storage, displaced());
  storage.Remove(lock(), FileInfo::Kind::kOther);
}

std::string FindDisplaced(Storage& storage, const std::string& target) {
  for (const Scratch& scratch : Scratch::In(storage, ParentOf(target))) {
    if (scratch.IsFor(target) && scratch.IsMidSwap(storage)) return scratch.displaced();
  }
  return "";
}

void SweepBeside(Storage& storage, const std::string& target) {
  const std::string directory = ParentOf(target);
  for (const Scratch& scratch : Scratch::In(storage, directory)) {
    bool may_hold_target = scratch.IsFor(target);
    try {
      const bool mid_swap = scratch.IsMidSwap(storage);
      may_hold_target &= mid_swap;
      if (mid_swap && !may_hold_target) continue;  // Another path's only checkpoint.
      const std::unique_ptr<FileLock> lock = storage.TryLock(scratch.lock());
      // The owner may have got further, or died there, between the first look and the lock.
      if (!lock || !lock->enforced() || scratch.IsMidSwap(storage) != mid_swap) continue;
      if (mid_swap) storage.Rename(scratch.displaced(), target);
      may_hold_target = false;
      // The dead save's last rename may not be durable, and if power failed now, the directory
      // being emptied could turn out to be the checkpoint again.
      storage.SyncDirectory(directory);
      scratch.Remove(storage);
    } catch (const Error&) {
      if (may_hold_target) throw;
    }
  }
}

}  // namespace tensorkeep
