#include "checkpoint/run.h"

#include <algorithm>

#include "checkpoint/scratch.h"
#include "storage/files.h"

namespace tensorkeep {

Run::Run(Storage& storage, const std::string& directory) : storage_(storage) {
  MakeDirectories(storage, directory);
  // Never removed: the lock on it, which ends with its process, is what counts.
  const std::string lock_file = JoinPath(directory, ".tensorkeep-writer");
  lock_ = storage.TryLock(lock_file);
  if (!lock_) {
    throw Error(Code::kAlreadyExists,
                "another CheckpointManager is writing to it; close that one, or open it with { "
                "readOnly: true }");
  }
  SweepBeside(storage, lock_file);
}

void Run::Unlock() {
  const std::lock_guard lock(mutex_);
  lock_.reset();
}

std::shared_ptr<const Ancestor> Run::AncestorOf(const std::string& item) {
  const std::lock_guard lock(mutex_);
  const auto found = ancestors_.find(item);
  return found == ancestors_.end() ? nullptr : found->second;
}

void Run::SetAncestor(const std::string& item, std::shared_ptr<const Ancestor> ancestor) {
  const std::lock_guard lock(mutex_);
  ancestors_[item].swap(ancestor);
}

void Run::MarkSpoilt(const std::string& file) {
  const std::lock_guard lock(mutex_);
  spoilt_.insert(file);
}

bool Run::IsSpoilt(const std::string& file) {
  const std::lock_guard lock(mutex_);
  return spoilt_.contains(file);
}

void Run::SetUnsaved(const std::string& path, bool unsaved) {
  const std::lock_guard lock(mutex_);
  unsaved_.erase(path);
  if (unsaved) unsaved_.insert(path);
}

bool Run::HoldsStep(const std::string& path) {
  const bool exists = storage_.Stat(path).exists();
  const std::lock_guard lock(mutex_);
  return exists && !unsaved_.contains(path);
}

std::vector<Error> Run::Scrub() {
  std::unique_lock lock(mutex_);
  const uint64_t share = scrubs_++ % kScrubPeriod;
  const auto ancestors = ancestors_;
  lock.unlock();

  std::vector<Error> damage;
  ChunkFetcher fetcher(storage_);
  for (const auto& [item, ancestor] : ancestors) {
    // It can have been linked while an earlier scrub was still finding that out.
    for (const Ancestor::File& file : ancestor->files) {
      if (IsSpoilt(file.name))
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
        if (!IsSpoilt(file)) fetcher.Fetch(JoinPath(ancestor->directory, file), place);
      } catch (const Error& error) {
        MarkSpoilt(file);
        damage.push_back(error);
      }
    }
  }
  return damage;
}

void Run::Remove(const std::string& path) {
  const FileInfo info = storage_.Stat(path);
  if (!info.exists()) return;
  if (info.kind != FileInfo::Kind::kDirectory) {
    storage_.Remove(path, info.kind);  // A link to a step elsewhere, which is not ours to empty.
    storage_.SyncDirectory(ParentOf(path));
    return;
  }
  const std::string gone = Scratch::For(path).gone();
  if (!storage_.Rename(path, gone)) return;
  // Or power loss could bring back its name with only some of its files.
  storage_.SyncDirectory(ParentOf(path));
  RemoveTree(storage_, gone);
}

AftercareResult TakeCare(Run& run, const Aftercare& aftercare) {
  AftercareResult result{.damage = run.Scrub()};
  const auto exists = [&](const std::string& path) { return run.HoldsStep(path); };
  if (!result.damage.empty() || !std::ranges::all_of(aftercare.needed, exists)) return result;
  for (const std::string& path : aftercare.doomed) {
    if (exists(path)) run.Remove(path);
  }
  result.pruned = true;
  return result;
}

}  // namespace tensorkeep
