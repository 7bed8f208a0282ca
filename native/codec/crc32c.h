#pragma once

#include "base/bytes.h"

namespace tensorkeep {

// The CRC-32C (Castagnoli) of `bytes`, continuing from the checksum of whatever came before them.
// Uses the processor's instruction where there is one.
uint32_t Crc32c(Bytes bytes, uint32_t before = 0);

// The same without special instructions.
uint32_t Crc32cPortable(Bytes bytes, uint32_t before = 0);

bool HasHardwareCrc32c();

}  // namespace tensorkeep
