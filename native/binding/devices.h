#pragma once

#include <napi.h>

#include "binding/client.h"
#include "device/cpu_device.h"
#include "device/cuda/cuda_device.h"

namespace tensorkeep::binding {

// Finds a device by its id, such as "cpu:0". Devices belong to the process, as the engine does, and
// are never destroyed.
Device& ToDevice(Napi::Value id);

// Has a GPU's driver lock the engine's reserved pages, if a GPU is in use.
void PinReservedMemory();

// The directory applies to all CUDA devices, from now on.
void SetCudaSpillDirectory(std::string directory, bool only_if_unset);

// A list of NativeShard. Each must have the rank given, and memory of exactly its size. Memory that
// comes as a view is pinned in `operation`, and a framework's memory is ordered after its producer.
std::vector<Shard> ToShards(Napi::Value array, size_t rank, size_t item_size, Operation& operation);

// The memory of a view that must have the size of `grid`'s array, pinned if `pins` is given.
uint8_t* MemoryOf(Napi::Value value, const ChunkGrid& grid, std::string_view name,
                  std::vector<BufferPin>* pins);

Box ToBox(Napi::Value object, size_t rank);

}  // namespace tensorkeep::binding
