#pragma once

#include "restore/extent.h"

namespace tensorkeep {

// Which bytes of which files a read needs. It and what it is given must outlive its extents.
class ReadPlan {
 public:
  explicit ReadPlan(const OpenCheckpoint& checkpoint) : checkpoint_(checkpoint) {}

  // Each adds what the target wants of the array, or of one of its chunks.
  void AddArray(const ArrayType& type, const ReadTarget& target);
  void AddChunk(const ArrayType& type, const ReadTarget& target, const StoredChunk& chunk);

  // In a good order to read them. Call it once, and last.
  std::vector<Extent> GroupIntoExtents();

 private:
  void AddVerbatim(const Piece& all);

  const OpenCheckpoint& checkpoint_;
  std::vector<Piece> pieces_;
};

// A stored chunk's number in its grid. Throws kCorrupt if it has none.
uint64_t NumberOf(const StoredChunk& chunk, const ArrayType& type, const StoredArray& array);

// Throws kCorrupt unless an array of ours has all of its chunks: Zarr would fill in zeros.
void CheckChunkCount(const ArrayType& type, const StoredArray& array);

}  // namespace tensorkeep
