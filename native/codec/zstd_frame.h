#pragma once

#include <optional>
#include <string>

#include "base/bytes.h"

// Single zstd frames, by libzstd. Thread-safe: each thread keeps contexts of its own.
namespace tensorkeep {

// How far back a match may lie. This is level 1's own window. Holding every level to it keeps a
// thread's tables to a few megabytes.
inline constexpr size_t kZstdWindowBytes = 512 * kKiB;

// Returns the frame's size, or nothing if it does not fit in `out`.
std::optional<size_t> ZstdCompress(Bytes in, MutableBytes out, int level);

// Throws kCorrupt unless `in` decodes to exactly `out.size()` bytes.
void ZstdDecompress(Bytes in, MutableBytes out);

// Decompresses frames of unknown size. Throws kLimit once the content grows past `limit`.
std::string ZstdDecompressUpTo(Bytes in, size_t limit);

}  // namespace tensorkeep
