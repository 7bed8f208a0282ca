#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <tuple>

#include "scheduler/arena.h"

namespace tensorkeep {

// A ChunkCache keeps decoded chunks in at most half of an arena. It gives up the least recently
// used ones whenever the arena is too full for another request. Not thread-safe.
class ChunkCache {
 public:
  // A Key is an owner, which is never used again once it has been erased; a chunk; and the first
  // byte of the part of that chunk.
  using Key = std::tuple<uint64_t, uintptr_t, size_t>;

  struct Entry {
    Key key;
    MutableBytes memory;
    bool is_valid = false;
    size_t pins = 1;
    std::list<Entry*>::iterator in_unpinned;
  };

  explicit ChunkCache(Arena& arena);
  ChunkCache(const ChunkCache&) = delete;
  ChunkCache& operator=(const ChunkCache&) = delete;

  // Pins and returns the entry, or null if there is no valid one.
  Entry* Lookup(const Key& key);

  // Returns a pinned entry for the caller to fill, or null if the key is taken or there is no room.
  Entry* Insert(const Key& key, size_t size);

  // Unpins an entry. A new one stays only if it `was_filled`.
  void Release(Entry& entry, bool was_filled = false);

  // Both functions free only the entries that are not pinned.
  void Erase(uint64_t owner);
  void Clear();

  bool has_pins() const { return unpinned_.size() < entries_.size(); }

 private:
  bool EvictOldest();
  void Free(Entry& entry);

  Arena& arena_;
  std::map<Key, Entry> entries_;
  std::list<Entry*> unpinned_;  // The least recently used comes first.
  size_t bytes_ = 0;
};

}  // namespace tensorkeep
