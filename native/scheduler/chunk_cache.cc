#include "scheduler/chunk_cache.h"

namespace tensorkeep {

ChunkCache::ChunkCache(Arena& arena) : arena_(arena) {
  arena.reclaim = [this] { return EvictOldest(); };
}

ChunkCache::Entry* ChunkCache::Lookup(const Key& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second.is_valid) return nullptr;
  Entry& entry = found->second;
  if (entry.pins++ == 0) unpinned_.erase(entry.in_unpinned);
  return &entry;
}

ChunkCache::Entry* ChunkCache::Insert(const Key& key, size_t size) {
  if (entries_.contains(key)) return nullptr;
  while (bytes_ + size > arena_.capacity() / 2) {
    if (!EvictOldest()) return nullptr;
  }
  const std::optional<MutableBytes> memory = arena_.TryTake(size);
  if (!memory) return nullptr;
  bytes_ += memory->size();
  return &entries_.emplace(key, Entry{key, *memory}).first->second;
}

void ChunkCache::Release(Entry& entry, bool was_filled) {
  entry.is_valid |= was_filled;
  if (--entry.pins > 0) return;
  if (!entry.is_valid) return Free(entry);
  entry.in_unpinned = unpinned_.insert(unpinned_.end(), &entry);
}

void ChunkCache::Erase(uint64_t owner) {
  const auto end = entries_.lower_bound({owner + 1, 0, 0});
  for (auto next = entries_.lower_bound({owner, 0, 0}); next != end;) {
    Entry& entry = next++->second;
    if (entry.pins > 0) continue;
    unpinned_.erase(entry.in_unpinned);
    Free(entry);
  }
}

void ChunkCache::Clear() {
  while (EvictOldest()) {
  }
}

bool ChunkCache::EvictOldest() {
  if (unpinned_.empty()) return false;
  Free(*unpinned_.front());
  unpinned_.pop_front();
  return true;
}

void ChunkCache::Free(Entry& entry) {
  bytes_ -= entry.memory.size();
  arena_.Give(entry.memory);
  entries_.erase(Key(entry.key));
}

}  // namespace tensorkeep
