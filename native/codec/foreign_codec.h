#pragma once

#include <memory>
#include <vector>

#include "base/bytes.h"

namespace tensorkeep {

// How another program stored the chunks of an array. These are only ever decoded.
struct ForeignCodec {
  enum class Compression { kNone, kZstd, kDeflate };

  Compression compression = Compression::kNone;
  bool has_crc32 = false;   // Zip's, of all that a chunk expands to.
  size_t header_bytes = 0;  // What it expands to before the elements.
  size_t swap_width = 0;    // The size of a number, if those are big-endian.
  // The array's axes from the slowest to the fastest, unless it is row-major.
  std::vector<size_t> order;

  // Whether any part of a chunk can be read without the rest.
  bool IsSeekable() const {
    return compression == Compression::kNone && !has_crc32 && header_bytes == 0;
  }

  // Whether the expanded bytes lie as they would in memory.
  bool IsPlain() const { return swap_width == 0 && order.empty(); }
};

class Expander;

// Expands one chunk a part at a time, in little memory however large it is. The input may be
// hostile: methods throw kCorrupt.
class ChunkStream {
 public:
  // `size` is that of the elements.
  ChunkStream(const ForeignCodec& codec, uint64_t size, uint32_t expected_crc32);
  ~ChunkStream();

  // Takes from the front of `in` and returns how much of `out` it filled. If that is not all of
  // `out`, or all elements have been given, it has no use for more calls without more input.
  size_t Expand(Bytes& in, MutableBytes out);

  // Call when the input has ended. Checks that the chunk did too, and its checksum.
  void Finish() const;

 private:
  const std::unique_ptr<Expander> expander_;
  const uint64_t start_;
  const uint64_t end_;
  const bool has_crc32_;
  const uint32_t expected_crc32_;
  uint64_t position_ = 0;
  uint32_t crc32_ = 0;
};

}  // namespace tensorkeep
