#pragma once

#include <deque>

#include "restore/extent.h"

namespace tensorkeep {

// Which bytes of which files a read needs. It and what it is given must outlive its extents.
class ReadPlan {
 public:
  explicit ReadPlan(const OpenCheckpoint& checkpoint) : checkpoint_(checkpoint) {}

  // Adds what the target wants of its array.
  void AddArray(const ReadTarget& target);

  // In a good order to read them. Call it once, and last.
  std::vector<Extent> GroupIntoExtents();

 private:
  void AddChunk(const ArrayType& type, const ReadTarget& target, const StoredChunk& chunk);
  void AddSeekable(Piece all);

  const OpenCheckpoint& checkpoint_;
  std::vector<Piece> pieces_;
  std::deque<Crc32Check> checks_;
};

}  // namespace tensorkeep
