#pragma once

#include "base/bytes.h"

namespace tensorkeep {

// memcpy for bytes that will not be read again soon. Its stores go around the cache, which saves
// reading the destination first and keeps the caller's working set in place.
void StreamCopy(uint8_t* to, const uint8_t* from, size_t size);

// Call after the last StreamCopy and before another thread is told to read the result.
void FinishStreamCopies();

}  // namespace tensorkeep
