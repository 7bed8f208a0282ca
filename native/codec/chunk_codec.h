#pragma once

#include "base/bytes.h"

namespace tensorkeep {

// The Zarr codec chain of an array. Immutable.
class ChunkCodec {
 public:
  // `bytes`, perhaps `blosc`, and `crc32c`. `shuffle_width` is the element size that blosc sees (1,
  // 2, 4 or 8), or 0 for no blosc.
  explicit ChunkCodec(size_t shuffle_width);

  size_t shuffle_width() const { return shuffle_width_; }

  size_t EncodedBound(size_t size) const;

  // Returns the part of `out` that it filled. `level` is a zstd level or blosc::kAutoLevel.
  Bytes Encode(Bytes chunk, int level, MutableBytes out) const;

  // The checksum with which an encoded chunk ends.
  static uint32_t Checksum(Bytes encoded);

  // Whether the bytes have the checksum that they end with, and that is the `expected` one: so a
  // whole chunk in the wrong place is caught.
  static bool IsWhole(Bytes encoded, uint32_t expected);

  // Fills `chunk`. Throws kCorrupt, before touching it, if the checksum is wrong.
  void Decode(Bytes encoded, uint32_t expected, MutableBytes chunk) const;

 private:
  size_t shuffle_width_ = 0;
};

}  // namespace tensorkeep
