#pragma once

#include "base/mutex.h"
#include "device/cuda/gpu_memory.h"

namespace tensorkeep::cuda {

// A GPU behind CUDA's driver. It is opened when its own or pinned memory is first asked for, since
// a context takes hundreds of megabytes of it.
class CudaDevice : public Device {
 public:
  // Makes memory of the kind kDisk.
  using Spill = std::function<std::shared_ptr<Memory>(Device&, size_t size)>;

  // The driver must have a device with that ordinal. `on_open` is called by the thread that has
  // opened it.
  CudaDevice(
      int ordinal, Spill spill, std::function<void()> on_open = [] {});

  std::shared_ptr<Memory> Allocate(size_t size, MemoryKind kind) override;
  void Enqueue(std::function<void()> copies, Fence fence) override;
  Capacity capacity() override;
  std::shared_ptr<Memory> AllocateSpare(size_t size) override;
  void StartSpareCopies(std::span<const SpareCopy> copies) override;

  bool is_open() const { return stream_ != nullptr; }

  // Locks pages that are on offer now, and not as they are first copied to. It serves every GPU.
  bool LockPages(MutableBytes pages);

  // See WrapGpuMemory.
  std::shared_ptr<Memory> Wrap(const ExternalBuffer& buffer);

 private:
  Gpu& Open();
  bool Pin(MutableBytes pages);
  size_t StartedBytes() const;

  const int ordinal_;
  const Spill spill_;
  const std::function<void()> on_open_;
  Mutex opening_;
  std::unique_ptr<Gpu> gpu_ GUARDED_BY(opening_);
  // The stream of `gpu_`, for callers that do not open it.
  std::atomic<CopyStream*> stream_ = nullptr;
  // One thread could start all copies; the others are for memory that DMA cannot reach.
  WorkQueue queue_{"tensorkeep-cuda", 4};
};

}  // namespace tensorkeep::cuda
