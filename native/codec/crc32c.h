#pragma once

#include "base/bytes.h"

namespace tensorkeep {

// The CRC-32C (Castagnoli) of `bytes`, continuing from the checksum of whatever came before them.
// Uses the processor's instruction where there is one.
uint32_t Crc32c(Bytes bytes, uint32_t before = 0);

// Computes Crc32c, and copies the bytes as StreamCopy does. They should be in the cache.
uint32_t CopyWithCrc32c(Bytes bytes, uint8_t* to, uint32_t before);

// The CRC-32C of two ranges in a row, from that of each.
uint32_t CombineCrc32c(uint32_t first, uint32_t second, uint32_t second_size);

// Crc32c without special instructions.
uint32_t Crc32cPortable(Bytes bytes, uint32_t before = 0);

bool HasHardwareCrc32c();

}  // namespace tensorkeep
