#pragma once

#include <string>

#include "codec/chunk_codec.h"
#include "codec/foreign_codec.h"
#include "slicing/chunk_grid.h"

namespace tensorkeep {

// How an array is cut and encoded. Arrays of one shape and dtype share it.
struct ArrayType {
  ChunkGrid grid;
  ChunkCodec codec;
  std::string document;                 // The zarr.json that says the same.
  std::optional<ForeignCodec> foreign;  // In place of those two, if another program wrote it.
};

}  // namespace tensorkeep
