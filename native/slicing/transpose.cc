#include "slicing/transpose.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "slicing/region.h"

namespace tensorkeep {
namespace {

// The copy, with the axes that stay innermost merged into its runs.
Region TransposingRegion(std::span<const size_t> shape, std::span<const size_t> axes,
                         size_t item_size) {
  std::vector<size_t> from_strides(shape.size());
  for (size_t axis = shape.size(), stride = item_size; axis-- > 0; stride *= shape[axis])
    from_strides[axis] = stride;
  Region region{.run_bytes = item_size};
  for (size_t place = axes.size(), to_stride = item_size; place-- > 0;) {
    const Region::Axis axis{shape[axes[place]], from_strides[axes[place]], to_stride};
    to_stride *= axis.count;
    if (region.axes.empty() && axis.from_stride == region.run_bytes) {
      region.run_bytes *= axis.count;
    } else if (axis.count != 1) {
      region.axes.push_back(axis);
    }
  }
  return region;
}

// One plane, whose `columns` are adjacent in the copy and whose `rows` are so in the original. It
// goes in tiles, so that each cache line is used up on both sides before it is evicted. A
// KnownBytes other than 0 is `run_bytes`, and lets each run become one load and one store.
template <size_t KnownBytes>
void CopyPlaneInTiles(Region::Axis rows, Region::Axis columns, size_t run_bytes,
                      const uint8_t* from, uint8_t* to) {
  constexpr size_t kTile = 32;
  const size_t bytes = KnownBytes == 0 ? run_bytes : KnownBytes;
  for (size_t top = 0; top < rows.count; top += kTile) {
    const size_t bottom = std::min(top + kTile, rows.count);
    for (size_t left = 0; left < columns.count; left += kTile) {
      const size_t right = std::min(left + kTile, columns.count);
      for (size_t row = top; row < bottom; ++row) {
        const uint8_t* const source = from + row * rows.from_stride;
        uint8_t* const target = to + row * rows.to_stride;
        for (size_t column = left; column < right; ++column)
          std::memcpy(target + column * bytes, source + column * columns.from_stride, bytes);
      }
    }
  }
}

auto PlaneCopierFor(size_t run_bytes) {
  if (run_bytes == 1) return &CopyPlaneInTiles<1>;
  if (run_bytes == 2) return &CopyPlaneInTiles<2>;
  if (run_bytes == 4) return &CopyPlaneInTiles<4>;
  return run_bytes == 8 ? &CopyPlaneInTiles<8> : &CopyPlaneInTiles<0>;
}

}  // namespace

void CopyTransposed(std::span<const size_t> shape, std::span<const size_t> axes, size_t item_size,
                    const uint8_t* from, uint8_t* to) {
  Region planes = TransposingRegion(shape, axes, item_size);
  if (planes.bytes() == 0) return;
  if (planes.axes.size() < 2) return CopyRegion(planes, from, to);
  const Region::Axis columns = planes.axes.front();
  planes.axes.erase(planes.axes.begin());
  const auto closest = std::ranges::min_element(planes.axes, {}, &Region::Axis::from_stride);
  const Region::Axis rows = *closest;
  planes.axes.erase(closest);
  const auto copy_plane = PlaneCopierFor(planes.run_bytes);
  planes.ForEachRun([&](size_t from_at, size_t to_at) {
    copy_plane(rows, columns, planes.run_bytes, from + from_at, to + to_at);
  });
}

}  // namespace tensorkeep
