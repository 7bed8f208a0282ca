#pragma once

#include "device/cuda/gpu_memory.h"

namespace tensorkeep::cuda {

// Memory that a framework allocated, and the stream on which it writes to that.
struct ForeignBuffer {
  Pointer pointer;
  size_t size;
  StreamHandle stream;
};

// Throws kInvalidArgument unless all of it, and its stream, belong to the device. The caller keeps
// both alive.
std::shared_ptr<Memory> WrapGpuMemory(Device& device, Gpu& gpu, const ForeignBuffer& buffer);

}  // namespace tensorkeep::cuda
