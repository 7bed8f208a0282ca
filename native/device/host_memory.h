#pragma once

#include "device/device.h"
#include "storage/storage.h"

// The kinds of memory that need no accelerator.
namespace tensorkeep {

// Memory that someone else allocated. It stays valid for as long as `owner`, or by agreement.
std::shared_ptr<Memory> WrapHostMemory(Device* device, MutableBytes bytes,
                                       std::shared_ptr<void> owner);

// Any kind but kDisk.
std::shared_ptr<Memory> AllocateHostMemory(Device& device, size_t size, MemoryKind kind);

// A file in `directory` with no name, so that it goes away with the process. What has not been
// written to it must not be read.
std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, Storage& storage,
                                          const std::string& directory);

}  // namespace tensorkeep
