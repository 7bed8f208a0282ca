#include "device/cuda/cuda_device.h"

#include "device/host_memory.h"

namespace tensorkeep::cuda {

CudaDevice::CudaDevice(int ordinal, Spill spill)
    : Device(Concat("cuda:", ordinal)), ordinal_(ordinal), spill_(std::move(spill)) {}

std::shared_ptr<Memory> CudaDevice::Allocate(size_t size, MemoryKind kind) {
  if (kind == MemoryKind::kDevice) return AllocateGpuMemory(*this, Open(), size);
  if (kind == MemoryKind::kDisk) return spill_(*this, size);
  return AllocateHostMemory(*this, size, kind, [this](MutableBytes pages) { return Pin(pages); });
}

void CudaDevice::Enqueue(std::function<void()> copies, Fence fence) {
  struct Work {
    std::function<void()> copies;  // Keeps the memory alive, also while the GPU uses it.
    Fence fence;
    size_t started_before = 0;

    void End(std::optional<Error> error) {
      copies = nullptr;  // What it holds is free by the time anyone hears of the fence.
      fence(std::move(error));
    }
  };
  const auto work = std::make_shared<Work>(Work{std::move(copies), std::move(fence)});
  queue_.Add(
      [this, work] {
        work->started_before = StartedBytes();
        work->copies();
      },
      [this, work](std::optional<Error> error) {
        // Tensors in the host's memory can then be saved while the GPU is busy, or after a fault.
        if (StartedBytes() == work->started_before) return work->End(std::move(error));
        stream_.load()->After([work, error = std::move(error)](const std::optional<Error>& later) {
          work->End(error ? error : later);
        });
      });
}

std::shared_ptr<Memory> CudaDevice::Wrap(const ExternalBuffer& buffer) {
  return WrapGpuMemory(*this, Open(), buffer);
}

Gpu& CudaDevice::Open() {
  const MutexLock lock(opening_);
  if (!gpu_) {
    gpu_ = std::make_unique<Gpu>(ordinal_);
    stream_ = &gpu_->copier.stream();
  }
  return *gpu_;
}

bool CudaDevice::Pin(MutableBytes pages) {
  const std::shared_ptr<const Context>& context = Open().context;
  OfferPages(pages);
  if (LockedPages::At(context, pages.data())->LockAll()) return true;
  WithdrawPages(pages);
  return false;
}

size_t CudaDevice::StartedBytes() const {
  const CopyStream* const stream = stream_;
  return stream == nullptr ? 0 : stream->started_bytes();
}

}  // namespace tensorkeep::cuda
