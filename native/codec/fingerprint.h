#pragma once

#include <array>

#include "base/bytes.h"

namespace tensorkeep {

// Tells chunks apart by their contents. It is NH, the hash in UMAC, four times over with shifted
// keys, and applied again to its own output. The keys are random for each process, so two different
// inputs of one size collide with a chance under 2^-126, whatever they are. It is never stored.
using Fingerprint = std::array<uint64_t, 4>;

// Of at most 64 MiB. Thread-safe. Uses AVX2 where the processor has it.
Fingerprint FingerprintOf(Bytes bytes);

// The same without special instructions.
Fingerprint FingerprintPortable(Bytes bytes);

}  // namespace tensorkeep
