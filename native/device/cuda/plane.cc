#include "device/cuda/plane.h"

#include <algorithm>
#include <utility>

namespace tensorkeep::cuda {
namespace {

// An axis that goes on where the one inside it ends, on both sides, only makes that one longer.
std::vector<Region::Axis> Merged(const std::vector<Region::Axis>& axes) {
  std::vector<Region::Axis> merged;
  for (const Region::Axis& axis : axes) {
    Region::Axis* const inner = merged.empty() ? nullptr : &merged.back();
    if (inner != nullptr && axis.from_stride == inner->count * inner->from_stride &&
        axis.to_stride == inner->count * inner->to_stride) {
      inner->count *= axis.count;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

}  // namespace

Plane Plane::Rows(size_t first, size_t count) const {
  Plane part = *this;
  part.host += first * host_pitch;
  part.device += first * device_pitch;
  part.height = count;
  return part;
}

void ForEachPlane(const Region& region, Direction direction, uint8_t* host, Pointer device,
                  const std::function<void(const Plane&)>& visit) {
  Region outer{region.from_offset, region.to_offset, region.run_bytes, Merged(region.axes)};
  Region::Axis rows{1, region.run_bytes, region.run_bytes};
  if (!outer.axes.empty()) {
    const auto longest = std::ranges::max_element(outer.axes, {}, &Region::Axis::count);
    rows = *longest;
    outer.axes.erase(longest);
  }
  const bool to_host = direction == Direction::kToHost;
  outer.ForEachRun([&](size_t from, size_t to) {
    visit({.direction = direction,
           .host = host + (to_host ? to : from),
           .device = device + (to_host ? from : to),
           .width = region.run_bytes,
           .height = rows.count,
           .host_pitch = to_host ? rows.to_stride : rows.from_stride,
           .device_pitch = to_host ? rows.from_stride : rows.to_stride});
  });
}

}  // namespace tensorkeep::cuda
