#pragma once

#include "device/cuda/gpu_memory.h"

namespace tensorkeep::cuda {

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
