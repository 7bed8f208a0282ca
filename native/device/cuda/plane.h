#pragma once

#include <functional>

#include "device/cuda/api.h"
#include "slicing/region.h"

namespace tensorkeep::cuda {

enum class Direction { kToHost, kToDevice };

// Rows of equal width on the host and on a device: what one call of the driver can copy.
struct Plane {
  Direction direction;
  uint8_t* host;  // Only read, on the way to the device.
  Pointer device;
  size_t width;
  size_t height = 1;
  size_t host_pitch = 0;
  size_t device_pitch = 0;

  size_t bytes() const { return width * height; }
  Plane Rows(size_t first, size_t count) const;
};

// Cuts a copy between two buffers into as few planes as its strides allow.
void ForEachPlane(const Region& region, Direction direction, uint8_t* host, Pointer device,
                  const std::function<void(const Plane&)>& visit);

}  // namespace tensorkeep::cuda
