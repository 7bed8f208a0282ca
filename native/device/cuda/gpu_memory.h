#pragma once

#include "device/cuda/copier.h"
#include "device/work_queue.h"

namespace tensorkeep::cuda {

// All that using a device's own memory takes. It must outlive that memory.
struct Gpu {
  explicit Gpu(int ordinal) : context(std::make_shared<Context>(ordinal)), copier(context) {}

  const std::shared_ptr<const Context> context;
  Copier copier;
  // The stream for copies into spare memory. A framework waits for those, so they must not queue
  // behind copies to the host.
  const Stream snapshots = NewStream(*context);
  // cuMemFree may wait for every kernel on the device, which neither JavaScript nor a thread with
  // the engine's lock can afford.
  WorkQueue frees{"tensorkeep-free", 1};
};

// Memory of the GPU itself, whoever allocated it.
class GpuMemory : public Memory {
 public:
  GpuMemory(Device& device, Gpu& gpu, Pointer pointer, size_t size)
      : Memory(&device, size), gpu_(gpu), pointer_(pointer) {}

  uint8_t* address() const override { return nullptr; }
  bool copies_by_dma() const override { return true; }

  void CopyToHost(const Region& region, uint8_t* host) const override;
  void CopyFromHost(const Region& region, const uint8_t* host) override;
  void StartCopyToHost(const Region& region, uint8_t* host) const override;
  void StartCopyFromHost(const Region& region, const uint8_t* host) override;

  Pointer pointer() const { return pointer_; }

  // The stream on which a framework writes to it, if one does.
  virtual std::optional<StreamHandle> producer() const { return std::nullopt; }

 protected:
  Gpu& gpu() const { return gpu_; }

 private:
  Gpu& gpu_;
  const Pointer pointer_;
};

// Zeros. Throws kLimit or kIo.
std::shared_ptr<Memory> AllocateGpuMemory(Device& device, Gpu& gpu, size_t size);

// As Device::AllocateSpare and Device::StartSpareCopies.
std::shared_ptr<Memory> AllocateSpareGpuMemory(Device& device, Gpu& gpu, size_t size);
void StartSpareGpuCopies(Gpu& gpu, std::span<const SpareCopy> copies);

// Memory that a framework allocated, and the stream on which it writes to that.
struct ExternalBuffer {
  Pointer pointer;
  size_t size;
  StreamHandle stream;
};

// Throws kInvalidArgument unless all of it, and its stream, belong to the device. The caller keeps
// both alive.
std::shared_ptr<Memory> WrapGpuMemory(Device& device, Gpu& gpu, const ExternalBuffer& buffer);

}  // namespace tensorkeep::cuda
