#include "run/run.h"

#include <algorithm>

#include "commit/disk_scratch.h"
#include "commit/store_upkeep.h"
#include "format/step_reader.h"
#include "storage/files.h"

namespace tensorkeep {

Run::Run(Storage& storage, const std::string& directory)
    : storage_(storage), directory_(directory) {
  ObjectStore* const store = storage.objects();
  if (store == nullptr) MakeDirectories(storage, directory);
  // Never removed: the lock on it, which ends with its process, is what counts.
  const std::string lock_file = JoinPath(directory, ".tensorkeep-writer");
  lock_ = storage.TryLock(lock_file);
  if (!lock_) {
    throw Error(Code::kAlreadyExists,
                "another CheckpointManager is writing to it; close that one, or open it with { "
                "readOnly: true }");
  }
  if (store == nullptr) {
    SweepBeside(storage, lock_file);
    return;
  }
  try {
    // The saves of a dead writer were last renewed at about the time of its lock, which has lapsed.
    SweepPrefixes(*store, directory, store->lease() / 2, false);
  } catch (const Error&) {
    return;  // What stays is in nobody's way.
  }
}

void Run::Unlock() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<FileLock> held = std::move(lock_);
  lock.unlock();
  if (held) held->Release();
}

void Run::ConfirmLock() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<FileLock> held = lock_;
  lock.unlock();
  if (held) held->Confirm();
}

std::shared_ptr<const DedupIndex> Run::DedupIndexOf(const std::string& item) {
  const std::lock_guard lock(mutex_);
  const auto found = dedup_indexes_.find(item);
  return found == dedup_indexes_.end() ? nullptr : found->second;
}

void Run::SetDedupIndex(const std::string& item, std::shared_ptr<const DedupIndex> ancestor) {
  const std::lock_guard lock(mutex_);
  dedup_indexes_[item].swap(ancestor);
}

void Run::MarkCorrupt(const std::string& file) {
  const std::lock_guard lock(mutex_);
  corrupt_.insert(file);
}

bool Run::IsCorrupt(const std::string& file) {
  const std::lock_guard lock(mutex_);
  return corrupt_.contains(file);
}

void Run::SetUnsaved(const std::string& path, bool unsaved) {
  const std::lock_guard lock(mutex_);
  unsaved_.erase(path);
  if (unsaved) unsaved_.insert(path);
}

bool Run::HoldsStep(const std::string& path) {
  const bool exists = tensorkeep::HoldsStep(storage_, path);
  const std::lock_guard lock(mutex_);
  return exists && !unsaved_.contains(path);
}

std::vector<Error> Run::Scrub() {
  std::unique_lock lock(mutex_);
  const uint64_t share = scrubs_++ % kScrubPeriod;
  const auto ancestors = dedup_indexes_;
  lock.unlock();

  std::vector<Error> damage;
  ChunkFetcher fetcher(storage_);
  for (const auto& [item, ancestor] : ancestors) {
    // It can have been linked while an earlier scrub was still finding that out.
    for (const DedupIndex::File& file : ancestor->files) {
      if (IsCorrupt(file.name))
        damage.push_back(Corrupt(JoinPath(ancestor->directory, file.name), " is damaged"));
    }
    std::vector<ChunkPlace> places;
    for (const auto& [key, place] : ancestor->chunks) {
      if (ancestor->files[place.file].inherited && ChunkKey::Hash()(key) % kScrubPeriod == share)
        places.push_back(place);
    }
    std::ranges::sort(places);
    for (const ChunkPlace& place : places) {
      const std::string& file = ancestor->files[place.file].name;
      try {
        if (!IsCorrupt(file)) fetcher.Fetch(JoinPath(ancestor->directory, file), place);
      } catch (const Error& error) {
        MarkCorrupt(file);
        damage.push_back(error);
      }
    }
  }
  return damage;
}

void Run::Remove(const std::string& path) {
  ConfirmLock();
  if (ObjectStore* const store = storage_.objects()) return RemovePrefix(*store, path);
  const FileInfo info = storage_.Stat(path);
  if (!info.exists()) return;
  if (info.kind != FileInfo::Kind::kDirectory) {
    storage_.Remove(path, info.kind);  // A link to a step elsewhere, which is not ours to empty.
    storage_.SyncDirectory(ParentOf(path));
    return;
  }
  const std::string gone = DiskScratch::For(path).gone();
  if (!storage_.Rename(path, gone)) return;
  // Or power loss could bring back its name with only some of its files.
  storage_.SyncDirectory(ParentOf(path));
  RemoveTree(storage_, gone);
}

RetentionResult TakeCare(Run& run, const Aftercare& aftercare) {
  run.ConfirmLock();
  RetentionResult result{.damage = run.Scrub()};
  for (const std::string& path : aftercare.needed) {
    if (!run.HoldsStep(path)) result.missing.push_back(path);
  }
  if (!result.damage.empty() || !result.missing.empty()) return result;
  for (const std::string& path : aftercare.expired) {
    if (run.HoldsStep(path)) run.Remove(path);
  }
  result.removed = aftercare.expired;
  return result;
}

}  // namespace tensorkeep
