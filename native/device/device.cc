#include "device/device.h"

#include <future>
#include <mutex>

namespace tensorkeep {

Memory::~Memory() {
  if (kind_) device_->usage_[static_cast<size_t>(*kind_)].used -= size_;
}

void Memory::CountAs(MemoryKind kind) {
  kind_ = kind;
  Device::Usage& usage = device_->usage_[static_cast<size_t>(kind)];
  const size_t used = usage.used += size_;
  size_t peak = usage.peak;
  while (peak < used && !usage.peak.compare_exchange_weak(peak, used)) {
  }
}

std::optional<Error> WaitForFence(const std::function<void(Fence)>& start) {
  const auto told = std::make_shared<std::promise<std::optional<Error>>>();
  std::future<std::optional<Error>> outcome = told->get_future();
  start([told](std::optional<Error> error) { told->set_value(std::move(error)); });
  return outcome.get();
}

void EnqueueAll(std::vector<DeviceWork> work, const Fence& fence) {
  struct Countdown {
    std::mutex mutex;
    size_t left = 0;
    std::optional<Error> error;
    Fence fence;
  };
  const auto countdown = std::make_shared<Countdown>();
  countdown->left = work.size() + 1;
  countdown->fence = fence;
  const Fence one_less = [countdown](std::optional<Error> error) {
    {
      const std::lock_guard lock(countdown->mutex);
      if (!countdown->error) countdown->error = std::move(error);
      if (--countdown->left > 0) return;
    }
    countdown->fence(countdown->error);
  };
  for (DeviceWork& item : work) {
    try {
      item.device->Enqueue(std::move(item.copies), one_less);
    } catch (...) {
      one_less(CurrentError());
    }
  }
  one_less(std::nullopt);
}

}  // namespace tensorkeep
