#include "slicing/transpose.h"

#include <algorithm>
#include <array>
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

// Transposes a square whose rows have 16 bytes. Each round interleaves its two halves, which
// compilers turn into the shuffles that every processor has.
template <typename Item>
void TransposeSquare(const uint8_t* from, size_t from_stride, uint8_t* to, size_t to_stride) {
  constexpr size_t kSide = 16 / sizeof(Item);
  constexpr size_t kHalf = kSide * kSide / 2;
  std::array<Item, 2 * kHalf> items;
  for (size_t i = 0; i < kSide; ++i) std::memcpy(&items[i * kSide], from + i * from_stride, 16);
  for (size_t round = 1; round < kSide; round *= 2) {
    std::array<Item, 2 * kHalf> mixed;
    for (size_t i = 0; i < kHalf; ++i) {
      mixed[2 * i] = items[i];
      mixed[2 * i + 1] = items[kHalf + i];
    }
    items = mixed;
  }
  for (size_t i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &items[i * kSide], 16);
}

// The same plane for narrow items: whole squares at once, and the edges item by item.
template <typename Item>
void CopyPlaneInSquares(Region::Axis rows, Region::Axis columns, size_t run_bytes,
                        const uint8_t* from, uint8_t* to) {
  constexpr size_t kSize = sizeof(Item);
  constexpr size_t kSide = 16 / kSize;
  constexpr size_t kTile = 64;
  const size_t height = rows.count / kSide * kSide;
  const size_t width = columns.count / kSide * kSide;
  for (size_t top = 0; top < height; top += kTile) {
    for (size_t left = 0; left < width; left += kTile) {
      for (size_t row = top; row < std::min(top + kTile, height); row += kSide) {
        for (size_t column = left; column < std::min(left + kTile, width); column += kSide) {
          TransposeSquare<Item>(from + column * columns.from_stride + row * kSize,
                                columns.from_stride, to + row * rows.to_stride + column * kSize,
                                rows.to_stride);
        }
      }
    }
  }
  const auto part = [](Region::Axis axis, size_t count) {
    return Region::Axis{count, axis.from_stride, axis.to_stride};
  };
  if (width < columns.count)
    CopyPlaneInTiles<kSize>(part(rows, height), part(columns, columns.count - width), run_bytes,
                            from + width * columns.from_stride, to + width * kSize);
  if (height < rows.count)
    CopyPlaneInTiles<kSize>(part(rows, rows.count - height), columns, run_bytes,
                            from + height * kSize, to + height * rows.to_stride);
}

auto PlaneCopierFor(size_t run_bytes) {
  if (run_bytes == 1) return &CopyPlaneInSquares<uint8_t>;
  if (run_bytes == 2) return &CopyPlaneInSquares<uint16_t>;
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
