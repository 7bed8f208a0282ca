#pragma once

#include "device/device.h"
#include "storage/storage.h"

namespace tensorkeep {

// A file in `directory` with no name, so that it goes away with the process. What has not been
// written to it must not be read.
std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, Storage& storage,
                                          const std::string& directory);

}  // namespace tensorkeep
