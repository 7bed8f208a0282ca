#pragma once

#include <deque>

#include "restore/extent.h"

namespace tensorkeep {

// The surroundings of a small slice are read and kept in pieces of this size.
inline constexpr size_t kReadAheadBytes = 256 * kKiB;

// A CacheUse says what a read keeps in the engine's cache. Each of its targets has one shard, in
// the host's memory, or none.
struct CacheUse {
  uint64_t owner = 0;  // Unless this is 0, the chunks that it needs only a part of are kept.
  // Whether a small slice of uncompressed data brings its surroundings along, which are kept too.
  bool reads_ahead = false;
};

// A ReadPlan says which bytes of which files a read needs. It and what it is given must outlive its
// extents.
class ReadPlan {
 public:
  explicit ReadPlan(const OpenCheckpoint& checkpoint, CacheUse cache = {},
                    HeldChunks* held = nullptr);

  // Adds what the target wants of its array.
  void AddArray(const ReadTarget& target);

  // Gives the extents in a good order to read them. Call it once, and last.
  std::vector<Extent> GroupIntoExtents();

  std::span<Piece> pieces() { return pieces_; }

 private:
  void AddChunk(const ArrayType& type, const ReadTarget& target, const StoredChunk& chunk);
  void AddSeekable(Piece all);
  void AddRange(const Piece& all, size_t first, size_t end);

  const OpenCheckpoint& checkpoint_;
  const CacheUse cache_;
  HeldChunks* const held_;
  const bool is_local_;
  std::vector<Piece> pieces_;
  std::deque<Crc32Check> checks_;
};

}  // namespace tensorkeep
