#pragma once

#include "base/bytes.h"

namespace tensorkeep {

using Crc32Function = uint32_t (*)(Bytes bytes, uint32_t before);

// Zip's CRC-32 of `bytes`, continuing from `before`. Node's zlib computes that without special
// instructions on x64, so there all but the last few bytes are folded first. `plain` does the rest.
uint32_t Crc32(Bytes bytes, uint32_t before, Crc32Function plain);

}  // namespace tensorkeep
