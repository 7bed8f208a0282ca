#pragma once

#include <functional>
#include <span>
#include <vector>

#include "codec/cast.h"
#include "format/array_index.h"

namespace tensorkeep {

// Rows are places along an array's first axis, in any order and with repeats. The nth of them goes
// to row n of a dense result. Immutable.
class Rows {
 public:
  struct Row {
    size_t index;  // The row's number in the array.
    size_t place;  // The row's number in the result.
  };

  // Throws kInvalidArgument unless each index is below `length`.
  Rows(std::span<const double> indices, size_t length);

  // The rows from `first` up to but not including `end`, by their index.
  std::span<const Row> Between(size_t first, size_t end) const;

  // The rows that a box of the grid holds.
  std::span<const Row> In(const ChunkGrid& grid, const Box& box) const {
    return Between(box.start[0], std::min(box.start[0] + box.shape[0], grid.bounds()[0]));
  }

  // Calls take(first, end) for each range of a decoded chunk's bytes that holds rows, in order.
  // Ranges that are at most `max_gap` bytes apart come as one.
  void ForEachRange(const ArrayType& type, size_t chunk, size_t max_gap,
                    const std::function<void(size_t, size_t)>& take) const;

  // Copies the rows that a box holds from its dense `bytes` to the result.
  void Gather(const ChunkGrid& grid, const Box& box, const uint8_t* bytes,
              const std::optional<Cast>& cast, uint8_t* result) const;

 private:
  std::vector<Row> rows_;  // By their index.
};

}  // namespace tensorkeep
