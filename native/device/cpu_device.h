#pragma once

#include "base/mutex.h"
#include "device/work_queue.h"

namespace tensorkeep {

// A device made of the host's memory and a few threads.
class CpuDevice : public Device {
 public:
  // What is not given stays as it is.
  struct Options {
    std::optional<std::vector<size_t>> cores;  // Empty for any.
    std::optional<std::string> spill_directory;
    size_t default_threads = 1;  // The most that copy at once, if there are no cores to go by.
    std::string default_spill_directory = "/tmp";
  };

  explicit CpuDevice(std::string name) : Device(std::move(name)) {}

  // Applies to what is allocated or started from now on.
  void Configure(Options options);

  std::shared_ptr<Memory> Allocate(size_t size, MemoryKind kind) override;
  void Enqueue(std::function<void()> copies, Fence fence) override;

 private:
  Mutex mutex_;
  Options options_ GUARDED_BY(mutex_);
  WorkQueue queue_{"tensorkeep-cpu", 1};
};

}  // namespace tensorkeep
