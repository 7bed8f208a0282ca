#pragma once

#include <span>

#include "base/bytes.h"

namespace tensorkeep {

// Copies a row-major array of `shape`, so that axis i of the copy is axis `axes[i]` of the
// original. `axes` is a permutation, and the two buffers do not overlap.
void CopyTransposed(std::span<const size_t> shape, std::span<const size_t> axes, size_t item_size,
                    const uint8_t* from, uint8_t* to);

}  // namespace tensorkeep
