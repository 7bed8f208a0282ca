#pragma once

#include "base/bytes.h"

// Byte planes: plane p of an array holds byte p of each element. In every function here there is
// one plane per byte of an element, each `count` bytes long, and no two ranges overlap.
namespace tensorkeep {

using Planes = std::span<uint8_t* const>;
using ConstPlanes = std::span<const uint8_t* const>;

// These use AVX2 or NEON where the processor has it.
void SplitPlanes(const uint8_t* elements, size_t count, Planes planes);
void JoinPlanes(ConstPlanes planes, size_t count, uint8_t* elements);

// The same without special instructions, for the elements from `first` on.
void SplitPlanesPortable(const uint8_t* elements, size_t first, size_t count, Planes planes);
void JoinPlanesPortable(ConstPlanes planes, size_t first, size_t count, uint8_t* elements);

bool HasVectorShuffle();

}  // namespace tensorkeep
