#pragma once

#include <optional>
#include <string>

#include "base/bytes.h"

// Single zstd frames. Thread-safe: each thread keeps contexts of its own.
namespace tensorkeep {

// Each compressor returns the frame's size, or nothing if it does not fit in `out`.

// Matches and entropy coding, at a zstd level.
std::optional<size_t> ZstdCompress(Bytes in, MutableBytes out, int level);

// Huffman coding alone. On skewed noise this is both faster and smaller than a match search.
std::optional<size_t> ZstdCompressEntropyOnly(Bytes in, MutableBytes out);

// Level 1's match search alone, which passes quickly over data that does not repeat.
std::optional<size_t> ZstdCompressMatchesOnly(Bytes in, MutableBytes out);

// Throws kCorrupt unless `in` decodes to exactly `out.size()` bytes.
void ZstdDecompress(Bytes in, MutableBytes out);

// For frames of unknown size. Throws kLimit once the content grows past `limit`.
std::string ZstdDecompressUpTo(Bytes in, size_t limit);

}  // namespace tensorkeep
