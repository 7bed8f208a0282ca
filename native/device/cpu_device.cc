#include "device/cpu_device.h"

#include "device/host_memory.h"
#include "device/spill_file.h"

namespace tensorkeep {

void CpuDevice::Configure(Options options) {
  const MutexLock lock(mutex_);
  if (!options.cores) options.cores = options_.cores;
  if (!options.spill_directory) options.spill_directory = options_.spill_directory;
  options_ = std::move(options);
  const size_t cores = options_.cores ? options_.cores->size() : 0;
  queue_.Configure(std::min<size_t>(cores > 0 ? cores : options_.default_threads, 8),
                   options_.cores);
}

std::shared_ptr<Memory> CpuDevice::Allocate(size_t size, MemoryKind kind) {
  if (kind != MemoryKind::kDisk) return AllocateHostMemory(*this, size, kind);
  MutexLock lock(mutex_);
  const std::string directory = options_.spill_directory.value_or(options_.default_spill_directory);
  lock.Unlock();
  return AllocateSpillFile(*this, size, LocalFileSystem(), directory);
}

void CpuDevice::Enqueue(std::function<void()> copies, Fence fence) {
  queue_.Add(std::move(copies), std::move(fence));
}

}  // namespace tensorkeep
