#include "device/device.h"
#include "base/mutex.h"

#include <future>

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
    Mutex mutex;
    std::atomic<size_t> left = 0;
    std::optional<Error> error GUARDED_BY(mutex);
  };
  const auto countdown = std::make_shared<Countdown>();
  countdown->left = work.size() + 1;
  const Fence one_less = [countdown, fence](std::optional<Error> error) {
    MutexLock lock(countdown->mutex);
    if (!countdown->error) countdown->error = std::move(error);
    if (--countdown->left > 0) return;
    const std::optional<Error> first = countdown->error;
    lock.Unlock();
    fence(first);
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
