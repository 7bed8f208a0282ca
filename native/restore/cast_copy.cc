#include "restore/cast_copy.h"

namespace tensorkeep {

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, uint8_t* to) {
  elements.ForEachRun([&](size_t from_at, size_t to_at) {
    cast.Run(from + from_at * cast.from_size(), to + to_at * cast.to_size(), elements.run_bytes);
  });
}

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, Memory& to) {
  if (to.address() != nullptr) return CastRegion(cast, elements, from, to.address());
  const size_t size = cast.to_size();
  const size_t most = 512 * kKiB / size;
  if (elements.bytes() > most) {
    for (Region& part : elements.Split(most)) {
      if (!part.axes.empty() && part.axes.back().count == 1) part.axes.pop_back();
      CastRegion(cast, part, from, to);
    }
    return;
  }
  Region to_buffer{.from_offset = elements.from_offset, .run_bytes = elements.run_bytes};
  Region to_memory{.to_offset = elements.to_offset * size, .run_bytes = elements.run_bytes * size};
  for (const Region::Axis& axis : elements.axes) {
    const size_t dense_stride = to_buffer.bytes();
    to_buffer.axes.push_back({axis.count, axis.from_stride, dense_stride});
    to_memory.axes.push_back({axis.count, dense_stride * size, axis.to_stride * size});
  }
  std::vector<uint8_t> buffer(to_memory.bytes());
  CastRegion(cast, to_buffer, from, buffer.data());
  to.CopyFromHost(to_memory, buffer.data());
}

}  // namespace tensorkeep
