#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "codec/chunk_scan.h"
#include "codec/packing.h"

namespace tensorkeep {

// How the chunks of an array are stored, whichever program wrote them.
struct ChunkCodec {
  // Each has a row in the table in chunk_codec.cc.
  enum class Compression { kNone, kBlosc, kZstd, kDeflate, kVarint };
  enum class Check {
    kNone,
    kCrc32c,  // Zarr's: of the stored bytes, and after them.
    kCrc32,   // Zip's: of all that the chunk expands to, and kept apart from it.
    // Zip's: of the elements, and expanded after them. Only an Extent checks it.
    kZipDescriptor,
  };

  // Both functions throw kUnsupported for a name that is not known.
  static Compression CompressionNamed(std::string_view name);
  static Check CheckNamed(std::string_view name);

  // What tensorkeep writes: blosc over numbers of `width` bytes, or with 0 no compression.
  static ChunkCodec Own(size_t width) {
    return {width == 0 ? Compression::kNone : Compression::kBlosc, Check::kCrc32c, width};
  }

  Compression compression = Compression::kNone;
  Check check = Check::kNone;
  size_t width = 0;  // The bytes of one number: 1, 2, 4 or 8.
  bool is_big_endian = false;
  size_t header_bytes = 0;  // What a chunk expands to before its elements.
  // The array's axes from the slowest to the fastest, unless it is row-major.
  std::vector<size_t> order;
  // The bytes from one element to the next along each axis, in a view of a larger buffer. A chunk
  // is then stored as the range from its first element to its last.
  std::vector<size_t> strides;
  Packing packing;  // Only with no compression, or of bits within varints.

  // Whether any part of a chunk can be read without the rest. A CRC-32 is then checked only by
  // reads of all of it.
  bool IsSeekable() const {
    return compression == Compression::kNone && check != Check::kCrc32c && header_bytes == 0 &&
           strides.empty();
  }

  // Whether a ChunkStream can decode it.
  bool IsStreamable() const;

  // Whether the decoded bytes lie as they would in memory.
  bool IsPlain() const { return !is_big_endian && order.empty(); }

  // Fills `chunk`. The input may be hostile: this throws kCorrupt, and for a wrong CRC-32C before
  // it touches `chunk`. `expected` is the checksum that an index has for the chunk, if any.
  // `is_final` says that the chunk is not read again soon, so its stores may go around the cache.
  void Decode(Bytes encoded, std::optional<uint32_t> expected, MutableBytes chunk,
              bool is_final = false) const;

  // The rest is only for the codecs that Own gives.

  size_t EncodedBound(size_t size) const;

  // Returns the part of `out` that it filled. `level` is a zstd level or blosc::kAutoLevel.
  Bytes Encode(ChunkScan& chunk, int level, MutableBytes out) const;
  Bytes Encode(Bytes chunk, int level, MutableBytes out) const {
    ChunkScan scan(chunk);
    return Encode(scan, level, out);
  }

  // The checksum with which an encoded chunk ends.
  static uint32_t Checksum(Bytes encoded);

  // Whether the bytes have the checksum that they end with, and that is the `expected` one: so a
  // whole chunk in the wrong place is caught.
  static bool MatchesChecksum(Bytes encoded, std::optional<uint32_t> expected);
};

class Expander;

// Expands one chunk a part at a time, in little memory however large it is. The input may be
// hostile: methods throw kCorrupt.
class ChunkStream {
 public:
  // `size` is that of the elements.
  ChunkStream(const ChunkCodec& codec, uint64_t size, uint32_t expected_crc32);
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
