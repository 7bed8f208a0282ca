#include "device/device_copies.h"

#include <utility>

namespace tensorkeep {

void DeviceCopies::ToHost(const Memory& from, Region region, uint8_t* to) {
  Add(from, [&from, region = std::move(region), to] { from.StartCopyToHost(region, to); });
}

void DeviceCopies::FromHost(const uint8_t* from, Region region, Memory& to) {
  Add(to, [from, region = std::move(region), &to] { to.StartCopyFromHost(region, from); });
}

void DeviceCopies::Add(const Memory& memory, std::function<void()> copy) {
  if (memory.copies_by_dma()) return by_dma_[memory.device()].push_back(std::move(copy));
  work_.push_back({memory.device(), std::move(copy)});
}

std::vector<DeviceWork> DeviceCopies::TakeWork() {
  for (auto& [device, copies] : std::exchange(by_dma_, {})) {
    work_.push_back({device, [all = std::move(copies)] {
                       for (const std::function<void()>& copy : all) copy();
                     }});
  }
  return std::exchange(work_, {});
}

}  // namespace tensorkeep
