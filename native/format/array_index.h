#pragma once

#include <string>
#include <vector>

#include "base/numbering.h"
#include "codec/chunk_codec.h"
#include "codec/chunk_scan.h"
#include "format/ocdbt.h"
#include "format/seal.h"
#include "slicing/chunk_grid.h"

namespace tensorkeep {

// The limit for a chunk that is decoded in one go.
inline constexpr size_t kMaxEncodedChunkBytes = kMaxChunkBytes + 32 * kKiB;

// How an array is cut and encoded. Arrays of one shape and dtype share it.
struct ArrayType {
  ChunkGrid grid;
  ChunkCodec codec;
  std::string document;  // The zarr.json that says the same. Set for a save.
  // The boxes of an array that no one grid describes, each with a grid and a codec of its own. They
  // then hold all of its chunks.
  std::vector<ArrayType> tiles;
};

struct StoredChunk {
  // The `file` of a chunk that a Zarr writer left out because it is all zeros.
  static constexpr uint32_t kZeros = UINT32_MAX;

  // The number in the grid of its array or tile. Before SetTypes, it counts on from one tile to the
  // next; or it is a number in ArrayIndex::coordinates, if that has any.
  uint64_t number = 0;
  // If the codec is seekable, this may be only the part of the chunk from its byte `first` on.
  uint64_t first = 0;
  uint32_t file = 0;  // The number in the checkpoint's FileSet.
  uint32_t tile = 0;  // Among its array's tiles, if that has any.
  uint64_t offset = 0;
  uint64_t length = 0;
  std::optional<uint32_t> checksum;  // If one is kept apart from the chunk.
  uint32_t padding = 0;  // The zeros that follow it, up to the next chunk or the end of the file.
  uint32_t array = 0;
  uint32_t position = 0;  // Among the chunks of an OCDBT index, in the order of their keys.
};

// A ChunkFingerprint is one entry of a step's file of fingerprints, as it is stored.
struct ChunkFingerprint {
  Fingerprint fingerprint{};
  uint64_t prefix = 0;    // ChunkScan::Prefix.
  uint64_t position = 0;  // StoredChunk::position; until the index is written, a record's number.
};

struct StoredArray {
  uint32_t type = 0;
  uint32_t first_chunk = 0;
  uint32_t chunk_count = 0;
};

// An ArrayIndex lists the arrays of a checkpoint, whichever program wrote it.
struct ArrayIndex {
  // Call once all chunks have been added, in any order. Throws kCorrupt if one has no array.
  void GroupChunks();

  // Call once, before any read. Throws kCorrupt if a chunk does not fit its array, or if an array
  // of an OCDBT index lacks one: Zarr would fill in zeros.
  void SetTypes(std::vector<ArrayType> given);

  std::span<const StoredChunk> ChunksOf(size_t array) const {
    return std::span(chunks).subspan(arrays[array].first_chunk, arrays[array].chunk_count);
  }

  // How a chunk is cut and encoded: the type of its tile, or else of its array.
  const ArrayType& TypeOf(const StoredChunk& chunk) const {
    const ArrayType& type = types[arrays[chunk.array].type];
    return type.tiles.empty() ? type : type.tiles[chunk.tile];
  }

  // Takes the text of a step's file of fingerprints. Throws kCorrupt.
  void SetFingerprints(std::string_view text);

  // Null unless the checkpoint stores one for the chunk.
  const ChunkFingerprint* FingerprintOf(const StoredChunk& chunk) const;

  std::string_view NameOf(size_t array) const {
    return array < names.size() ? names[array] : "a tensor";
  }

  std::vector<ArrayType> types;
  std::vector<StoredArray> arrays;
  std::vector<StoredChunk> chunks;

  // The rest comes only from an OCDBT index.
  Numbering names;
  Numbering documents;  // The zarr.json of each type.
  // Texts such as "/2/0", until SetTypes has given the chunks their numbers.
  Numbering coordinates;
  std::vector<ChunkFingerprint> fingerprints;  // In order of position.
  uint64_t fingerprint_key = 0;                // FingerprintKey::id.
};

// Every chunk is known to lie within one of `data_files`, and its `file` indexes them. The input
// may be hostile: this throws kCorrupt, kUnsupported or kLimit.
ArrayIndex DecodeArrayIndex(Bytes manifest, const ocdbt::ReadNode& read_node, Bytes checksums,
                            std::span<const SealedFile> data_files);

}  // namespace tensorkeep
