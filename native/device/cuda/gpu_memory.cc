#include "device/cuda/gpu_memory.h"

namespace tensorkeep::cuda {
namespace {

void Complete(CopyStream& stream, const std::function<void()>& start) {
  try {
    start();
  } catch (...) {
    stream.Finish();  // What did start still uses the caller's buffer.
    throw;
  }
  if (const std::optional<Error> error = stream.Finish()) throw Error(*error);
}

class OwnMemory : public GpuMemory {
 public:
  OwnMemory(Device& device, Gpu& gpu, Pointer pointer, size_t size)
      : GpuMemory(device, gpu, pointer, size) {
    CountAs(MemoryKind::kDevice);
  }

  ~OwnMemory() override {
    if (size() == 0) return;
    try {
      gpu().frees.Add(
          [&gpu = gpu(), pointer = pointer()] {
            gpu.copier.stream().Finish();  // It may not even have been cleared yet.
            gpu.context->Try(&Api::MemFree, pointer);
          },
          [](const std::optional<Error>&) {});
    } catch (...) {
      gpu().context->Try(&Api::MemFree, pointer());
    }
  }
};

}  // namespace

void GpuMemory::CopyToHost(const Region& region, uint8_t* host) const {
  Complete(gpu_.copier.stream(), [&] { StartCopyToHost(region, host); });
}

void GpuMemory::CopyFromHost(const Region& region, const uint8_t* host) {
  Complete(gpu_.copier.stream(), [&] { StartCopyFromHost(region, host); });
}

void GpuMemory::StartCopyToHost(const Region& region, uint8_t* host) const {
  gpu_.copier.Start(region, Direction::kToHost, host, pointer_);
}

void GpuMemory::StartCopyFromHost(const Region& region, const uint8_t* host) {
  gpu_.copier.Start(region, Direction::kToDevice, const_cast<uint8_t*>(host), pointer_);
}

std::shared_ptr<Memory> AllocateGpuMemory(Device& device, Gpu& gpu, size_t size) {
  if (size == 0) return std::make_shared<OwnMemory>(device, gpu, 0, 0);
  Pointer pointer = 0;
  Result result = gpu.context->Try(&Api::MemAlloc, &pointer, size);
  if (result == Result::kOutOfMemory) {
    WaitForFence([&](Fence fence) { gpu.frees.Add([] {}, std::move(fence)); });
    result = gpu.context->Try(&Api::MemAlloc, &pointer, size);
  }
  if (result != Result::kSuccess)
    throw gpu.context->Failure(Concat("allocate ", size, " bytes"), result);
  auto memory = std::make_shared<OwnMemory>(device, gpu, pointer, size);
  gpu.copier.stream().StartZeroing(pointer, size);
  return memory;
}

}  // namespace tensorkeep::cuda
