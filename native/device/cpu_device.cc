#include "device/cpu_device.h"

#include "device/host_memory.h"
#include "system/thread.h"

namespace tensorkeep {

CpuDevice::~CpuDevice() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads_) thread.join();
}

void CpuDevice::Configure(Options options) {
  const std::lock_guard lock(mutex_);
  options_ = std::move(options);
}

std::shared_ptr<Memory> CpuDevice::Allocate(size_t size, MemoryKind kind) {
  if (kind != MemoryKind::kDisk) return AllocateHostMemory(*this, size, kind);
  std::unique_lock lock(mutex_);
  const std::string directory = options_.spill_directory;
  lock.unlock();
  return AllocateSpillFile(*this, size, LocalStorage(), directory);
}

void CpuDevice::Enqueue(std::function<void()> copies, Fence fence) {
  const std::lock_guard lock(mutex_);
  if (threads_.size() < options_.threads && threads_.size() <= busy_ + queue_.size()) {
    threads_.reserve(options_.threads);
    threads_.push_back(
        StartThread({"tensorkeep-cpu", {}, /*yields_to_waker=*/true}, [this] { Work(); }));
  }
  queue_.emplace_back(std::move(copies), std::move(fence));
  wake_.notify_one();
}

void CpuDevice::Work() {
  std::optional<std::vector<size_t>> cores;
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [&] { return stopping_ || (!queue_.empty() && busy_ < options_.threads); });
    if (queue_.empty()) return;
    if (cores != options_.cores) KeepThisThreadOn(cores.emplace(options_.cores));
    {
      auto item = std::move(queue_.front());
      queue_.pop_front();
      ++busy_;
      lock.unlock();
      std::optional<Error> error;
      try {
        item.first();
      } catch (...) {
        error = CurrentError();
      }
      item.first = nullptr;  // What it holds is free by the time anyone hears of the fence.
      item.second(std::move(error));
    }
    lock.lock();
    --busy_;
  }
}

}  // namespace tensorkeep
