#include "run/run.h"

#include <algorithm>

#include "storage/files.h"

namespace tensorkeep {

Run::Run(Repository& repository, const std::string& directory)
    : repository_(repository),
      directory_(directory),
      // The file is never removed: the lock on it, which ends with its process, is what counts.
      lock_(repository.LockRun(JoinPath(directory, ".tensorkeep-writer"))) {
  if (lock_) return;
  throw Error(Code::kAlreadyExists,
              "another CheckpointManager is writing to it; close that one, or open it with "
              "{ readOnly: true }");
}

void Run::Unlock() {
  MutexLock lock(mutex_);
  const std::shared_ptr<FileLock> held = std::move(lock_);
  lock.Unlock();
  if (held) held->Release();
}

void Run::ConfirmLock() {
  MutexLock lock(mutex_);
  const std::shared_ptr<FileLock> held = lock_;
  lock.Unlock();
  if (held) held->Confirm();
}

std::shared_ptr<const DedupIndex> Run::DedupIndexOf(const std::string& item) {
  const MutexLock lock(mutex_);
  const auto found = dedup_indexes_.find(item);
  return found == dedup_indexes_.end() ? nullptr : found->second;
}

void Run::SetDedupIndex(const std::string& item, std::shared_ptr<const DedupIndex> index) {
  const MutexLock lock(mutex_);
  dedup_indexes_[item].swap(index);
}

void Run::MarkCorrupt(const std::string& file) {
  const MutexLock lock(mutex_);
  corrupt_.insert(file);
}

bool Run::IsCorrupt(const std::string& file) {
  const MutexLock lock(mutex_);
  return corrupt_.contains(file);
}

void Run::SetUnsaved(const std::string& path, bool unsaved) {
  const MutexLock lock(mutex_);
  unsaved_.erase(path);
  if (unsaved) unsaved_.insert(path);
}

bool Run::HoldsStep(const std::string& path) {
  const bool exists = repository_.HoldsStep(path);
  const MutexLock lock(mutex_);
  return exists && !unsaved_.contains(path);
}

std::vector<Error> Run::Scrub() {
  MutexLock lock(mutex_);
  const uint64_t part = scrubs_++ % kScrubPeriod;
  const auto indexes = dedup_indexes_;
  lock.Unlock();

  std::vector<Error> damage;
  ChunkFetcher fetcher(repository_);
  for (const auto& [item, index] : indexes) {
    // This step may have linked a file before an earlier scrub had found the file corrupt.
    for (const DedupIndex::File& file : index->files) {
      if (IsCorrupt(file.name))
        damage.push_back(Corrupt(JoinPath(index->directory, file.name), " is damaged"));
    }
    std::vector<ChunkPlace> places;
    for (const auto& [key, place] : index->chunks) {
      if (index->files[place.file].inherited && ChunkKey::Hash()(key) % kScrubPeriod == part)
        places.push_back(place);
    }
    std::ranges::sort(places);
    for (const ChunkPlace& place : places) {
      const std::string& file = index->files[place.file].name;
      try {
        if (!IsCorrupt(file)) fetcher.Fetch(JoinPath(index->directory, file), place);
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
  repository_.RemoveStep(path);
}

}  // namespace tensorkeep
