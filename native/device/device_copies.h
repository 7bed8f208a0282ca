#pragma once

#include <map>
#include <vector>

#include "device/device.h"

namespace tensorkeep {

// Collects copies between devices and the host, as work for EnqueueAll. Those by DMA become one
// piece of work for each device, so that its driver gets many small ones in a row; each of the
// others is work of its own, so that the device's threads share them. Both sides of a copy must
// stay valid until the fence.
class DeviceCopies {
 public:
  void ToHost(const Memory& from, Region region, uint8_t* to);
  void FromHost(const uint8_t* from, Region region, Memory& to);

  // Leaves it empty.
  std::vector<DeviceWork> TakeWork();

 private:
  void Add(const Memory& memory, std::function<void()> copy);

  std::vector<DeviceWork> work_;
  std::map<Device*, std::vector<std::function<void()>>> by_dma_;
};

}  // namespace tensorkeep
