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
  if (!options.cores) options.cores = options_.cores;
  if (!options.spill_directory) options.spill_directory = options_.spill_directory;
  options_ = std::move(options);
}

size_t CpuDevice::MostThreads() const {
  const size_t cores = options_.cores ? options_.cores->size() : 0;
  return std::min<size_t>(cores > 0 ? cores : options_.default_threads, 8);
}

std::shared_ptr<Memory> CpuDevice::Allocate(size_t size, MemoryKind kind) {
  if (kind != MemoryKind::kDisk) return AllocateHostMemory(*this, size, kind);
  std::unique_lock lock(mutex_);
  const std::string directory = options_.spill_directory.value_or(options_.default_spill_directory);
  lock.unlock();
  return AllocateSpillFile(*this, size, LocalStorage(), directory);
}

void CpuDevice::Enqueue(std::function<void()> copies, Fence fence) {
  const std::lock_guard lock(mutex_);
  if (threads_.size() < MostThreads() && threads_.size() <= busy_ + queue_.size()) {
    threads_.reserve(MostThreads());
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
    wake_.wait(lock, [&] { return stopping_ || (!queue_.empty() && busy_ < MostThreads()); });
    if (queue_.empty()) return;
    if (options_.cores && cores != options_.cores) KeepThisThreadOn(cores.emplace(*options_.cores));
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
