#pragma once

#include "device/device.h"
#include "format/reader.h"

namespace tensorkeep {

// Gives each array as memory in a private mapping of its file, or null if it has to be read: it is
// not stored as it lies in memory, it is not aligned to the width of its numbers, or its file is
// damaged. A write to one memory shows in no other, and never in a file. It checks no checksum.
// Throws kUnsupported for a file that is not local.
std::vector<std::shared_ptr<Memory>> MapArrays(const OpenCheckpoint& checkpoint,
                                               std::span<const uint32_t> arrays);

// Gives each array as memory of the kind kDisk that reads the checkpoint's own file. Gives nothing
// unless all of them lie in local files as they would in memory, and have no checksum.
std::vector<std::shared_ptr<Memory>> ArraysInFiles(
    const std::shared_ptr<const OpenCheckpoint>& checkpoint, std::span<const uint32_t> arrays,
    const std::shared_ptr<Device>& device);

}  // namespace tensorkeep
