#pragma once

#include "device/device.h"
#include "system/pages.h"

// Memory that the host can use in place.
namespace tensorkeep {

// Memory that someone else allocated. It stays valid for as long as `owner`, or by agreement.
std::shared_ptr<Memory> WrapHostMemory(Device* device, MutableBytes bytes,
                                       std::shared_ptr<void> owner);

// Any kind but kDisk. `pin` locks the pages of kPinnedHost, or returns false.
std::shared_ptr<Memory> AllocateHostMemory(Device& device, size_t size, MemoryKind kind,
                                           const std::function<bool(MutableBytes)>& pin = PinPages);

}  // namespace tensorkeep
