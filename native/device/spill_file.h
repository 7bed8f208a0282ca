#pragma once

#include "device/device.h"
#include "storage/file_system.h"

namespace tensorkeep {

// A range of a file as memory of the kind kDisk. What has not been written to it must not be read.
std::shared_ptr<Memory> PartOfFile(Device& device, std::shared_ptr<File> file, uint64_t start,
                                   size_t size);

// All of a new spill file.
std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, FileSystem& disk,
                                          const std::string& directory);

}  // namespace tensorkeep
