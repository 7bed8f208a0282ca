#pragma once

#include <optional>
#include <string>
#include <vector>

#include "slicing/region.h"

namespace tensorkeep {

inline constexpr size_t kMaxRank = 32;
inline constexpr size_t kMaxChunkBytes = 4 * kMiB;  // The limit for the chunks that we write.

// A row-major array cut into Zarr's regular grid. Chunks are numbered in row-major order, and all
// have the same size: where one overhangs the array, the rest of it is zeros. Immutable.
class ChunkGrid {
 public:
  // Throws kLimit if the rank, a chunk or the array is too large.
  ChunkGrid(std::vector<size_t> shape, std::vector<size_t> chunk_shape, size_t item_size);

  // The same chunks as a tile of a larger array: they cover only the box at `start`, and overhang
  // that. Throws kCorrupt unless the box lies within the array.
  ChunkGrid AsTileOf(const ChunkGrid& array, std::vector<size_t> start) const;

  const Box& whole() const { return whole_; }
  // Where the chunks' elements end along each axis: the array's shape, or the end of a tile.
  const std::vector<size_t>& bounds() const { return is_tile() ? tile_end_ : whole_.shape; }
  bool is_tile() const { return !tile_end_.empty(); }
  size_t rank() const { return whole_.shape.size(); }
  size_t item_size() const { return item_size_; }
  size_t array_bytes() const { return array_bytes_; }
  size_t chunk_bytes() const { return chunk_bytes_; }
  size_t chunk_count() const { return chunk_count_; }

  // With its overhang.
  Box BoxOf(size_t chunk) const;

  // The copy from the array to the chunk.
  Region RegionOf(size_t chunk) const;

  // How many of the chunk's bytes lie in the array.
  size_t BytesInside(size_t chunk) const;

  // Where the chunk starts in the array, if it lies there whole and in one piece.
  std::optional<size_t> OffsetIfContiguous(size_t chunk) const;

  // Copies a chunk out of the array with StreamCopy, or into it.
  void Gather(const uint8_t* array, size_t chunk, uint8_t* out) const;
  void Scatter(const uint8_t* in, size_t chunk, uint8_t* array) const;

  // The chunk's coordinates as they end its Zarr key, such as "/2/0", and the reverse.
  std::string Coordinates(size_t chunk) const;
  std::optional<size_t> ChunkAt(std::string_view coordinates) const;

 private:
  bool IsOneChunk() const {
    return chunk_count_ == 1 && array_bytes_ == chunk_bytes_ && !is_tile();
  }

  Box whole_;
  std::vector<size_t> tile_start_;  // Both are empty unless it is a tile.
  std::vector<size_t> tile_end_;
  std::vector<size_t> chunk_shape_;
  std::vector<size_t> chunks_along_;
  size_t item_size_;
  size_t array_bytes_;
  size_t chunk_bytes_;
  size_t chunk_count_ = 1;
};

}  // namespace tensorkeep
