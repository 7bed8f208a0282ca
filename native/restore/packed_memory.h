#pragma once

#include "device/device.h"

namespace tensorkeep {

// Memory that takes a byte for each element, and packs the low `bits` of each into `packed`. It
// cannot be read, and each element must be written once.
std::shared_ptr<Memory> PackInto(std::shared_ptr<Memory> packed, size_t bits);

}  // namespace tensorkeep
