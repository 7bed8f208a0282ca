#pragma once

#include <optional>

#include "base/bytes.h"

namespace tensorkeep {

// The Zarr codec chain of an array. Immutable.
class ChunkCodec {
 public:
  // The chains of Zarr v2 as Orbax writes it, which have no checksum and are only decoded.
  enum class Foreign { kRaw, kZstd };
  explicit ChunkCodec(Foreign foreign) : foreign_(foreign) {}

  // `bytes`, perhaps `blosc`, and `crc32c`. `shuffle_width` is the element size that blosc sees (1,
  // 2, 4 or 8), or 0 for no blosc.
  explicit ChunkCodec(size_t shuffle_width);

  size_t shuffle_width() const { return shuffle_width_; }
  bool is_foreign() const { return foreign_.has_value(); }

  size_t EncodedBound(size_t size) const;

  // Returns the part of `out` that it filled. `level` is a zstd level or blosc::kAutoLevel.
  Bytes Encode(Bytes chunk, int level, MutableBytes out) const;

  // The checksum with which an encoded chunk ends.
  static uint32_t Checksum(Bytes encoded);

  // Whether the bytes have the checksum that they end with, and that is the `expected` one: so a
  // whole chunk in the wrong place is caught.
  static bool IsWhole(Bytes encoded, uint32_t expected);

  // Fills `chunk`. Throws kCorrupt, before touching it, if there is a checksum and it is wrong.
  void Decode(Bytes encoded, uint32_t expected, MutableBytes chunk) const;

 private:
  size_t shuffle_width_ = 0;
  std::optional<Foreign> foreign_;
};

}  // namespace tensorkeep
