#pragma once

#include <string>
#include <vector>

#include "format/seal.h"
#include "ocdbt/ocdbt.h"

namespace tensorkeep {

struct StoredChunk {
  // In place of a file, for a chunk that a Zarr writer left out because it is all zeros.
  static constexpr uint32_t kZeros = UINT32_MAX;

  std::string coordinates;  // As ChunkGrid spells them.
  uint32_t file = 0;
  uint32_t checksum = 0;
  uint64_t offset = 0;
  uint64_t length = 0;
  uint32_t padding = 0;  // The zeros that follow it, up to the next chunk or the end of the file.

  // For another program's chunk, in place of the coordinates: its number in the grid. If the codec
  // is seekable, this may be only the part of that chunk from its byte `first` on.
  uint64_t number = 0;
  uint64_t first = 0;
};

struct StoredArray {
  std::string name;
  uint32_t document = 0;
  std::vector<StoredChunk> chunks;
};

// What an OCDBT store holds, seen as Zarr arrays.
struct ArrayIndex {
  std::vector<std::string> documents;  // Each distinct zarr.json, once.
  std::vector<StoredArray> arrays;
};

// Every chunk is known to lie within one of `data_files`, and its `file` indexes them. The input
// may be hostile: this throws kCorrupt, kUnsupported or kLimit.
ArrayIndex DecodeArrayIndex(Bytes manifest, const ocdbt::ReadNode& read_node, Bytes checksums,
                            std::span<const SealedFile> data_files);

}  // namespace tensorkeep
