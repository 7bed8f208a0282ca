#include "restore/rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace tensorkeep {

Rows::Rows(std::span<const double> indices, size_t length) {
  rows_.reserve(indices.size());
  for (const double index : indices) {
    const bool is_inside = index >= 0 && index < static_cast<double>(length);
    if (!is_inside) throw Error(Code::kInvalidArgument, "a row lies outside its array");
    rows_.push_back({static_cast<size_t>(index), rows_.size()});
  }
  std::ranges::sort(rows_, {}, &Row::index);
}

std::span<const Rows::Row> Rows::Between(size_t first, size_t end) const {
  return {std::ranges::lower_bound(rows_, first, {}, &Row::index),
          std::ranges::lower_bound(rows_, std::max(first, end), {}, &Row::index)};
}

void Rows::ForEachRange(const ArrayType& type, size_t chunk, size_t max_gap,
                        const std::function<void(size_t, size_t)>& take) const {
  const Box box = type.grid.BoxOf(chunk);
  const std::span<const Row> rows = In(type.grid, box);
  if (rows.empty()) return;
  // A row is one run of bytes for each place along the axes that are stored ahead of the first.
  size_t runs = 1;
  for (const size_t axis : type.codec.order) {
    if (axis == 0) break;
    runs *= box.shape[axis];
  }
  const size_t run_bytes = type.grid.chunk_bytes() / runs / box.shape[0];
  size_t first = (rows[0].index - box.start[0]) * run_bytes;
  size_t end = first;
  for (size_t run = 0; run < runs; ++run) {
    for (const Row& row : rows) {
      const size_t at = (run * box.shape[0] + row.index - box.start[0]) * run_bytes;
      if (at > end + max_gap) take(std::exchange(first, at), end);
      end = at + run_bytes;
    }
  }
  take(first, end);
}

void Rows::Gather(const ChunkGrid& grid, const Box& box, const uint8_t* bytes,
                  const std::optional<Cast>& cast, uint8_t* result) const {
  const std::span<const Row> rows = In(grid, box);
  if (rows.empty()) return;
  Box one_row = grid.whole();
  one_row.start[0] = box.start[0];
  one_row.shape[0] = 1;
  const std::optional<Region> elements = OverlapWithin(grid.bounds(), box, one_row, 1);
  if (!elements) return;
  const size_t from_size = grid.item_size();
  const size_t to_size = cast ? cast->to_size() : from_size;
  const size_t from_stride = box.Elements() / box.shape[0];
  const size_t to_stride = one_row.Elements();
  for (const Row& row : rows) {
    elements->ForEachRun([&](size_t from_at, size_t to_at) {
      const uint8_t* from =
          bytes + ((row.index - box.start[0]) * from_stride + from_at) * from_size;
      uint8_t* to = result + (row.place * to_stride + to_at) * to_size;
      if (cast) return cast->Run(from, to, elements->run_bytes);
      std::memcpy(to, from, elements->run_bytes * to_size);
    });
  }
}

}  // namespace tensorkeep
