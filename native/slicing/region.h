#pragma once

#include <optional>
#include <vector>

#include "base/bytes.h"

namespace tensorkeep {

// A rectangular part of an array. Whoever holds one holds its elements densely, in row-major order.
struct Box {
  std::vector<size_t> start;
  std::vector<size_t> shape;

  size_t Elements() const;
  bool operator==(const Box&) const = default;
};

// Cuts `count` elements of an array, from the one numbered `first` in row-major order, into boxes
// that follow one another in that order. There are fewer than two for each axis.
std::vector<Box> BoxesOfRange(const std::vector<size_t>& shape, size_t first, size_t count);

// A strided copy between two buffers: equal runs of bytes, on a grid of any rank.
struct Region {
  struct Axis {
    size_t count;
    size_t from_stride;
    size_t to_stride;
  };

  size_t from_offset = 0;
  size_t to_offset = 0;
  size_t run_bytes = 0;
  std::vector<Axis> axes;  // Innermost first.

  size_t bytes() const;
  size_t from_span() const;  // From its first byte in the source to the end of its last.

  // The same bytes as regions of about `bytes_each`, or as small as the outermost axis allows.
  std::vector<Region> Split(size_t bytes_each) const;

  // Calls copy(offset in the source, offset in the destination) for each run.
  template <typename Copy>
  void ForEachRun(const Copy& copy) const {
    Walk(axes.size(), from_offset, to_offset, copy);
  }

 private:
  template <typename Copy>
  void Walk(size_t rank, size_t from, size_t to, const Copy& copy) const {
    if (rank == 0) return copy(from, to);
    const Axis& axis = axes[rank - 1];
    for (size_t i = 0; i < axis.count; ++i) {
      Walk(rank - 1, from + i * axis.from_stride, to + i * axis.to_stride, copy);
    }
  }
};

// How to copy the elements that two boxes of one array share, if there are any.
std::optional<Region> Overlap(const Box& from, const Box& to, size_t item_size);

// The Overlap of boxes that may reach past the end of the array, whose shape is `bounds`. What lies
// past the end is left out.
std::optional<Region> OverlapWithin(const std::vector<size_t>& bounds, const Box& from,
                                    const Box& to, size_t item_size);

// Copies with StreamCopy, and finishes that.
void CopyRegion(const Region& region, const uint8_t* from, uint8_t* to);

}  // namespace tensorkeep
