#pragma once

#include <string_view>

#include "base/bytes.h"

namespace tensorkeep {

// One of GGUF's quantized dtypes, in which a block of bytes holds many elements and their scales.
struct GgmlBlock {
  std::string_view name;
  size_t elements;
  size_t bytes;
  // Gives the same float32 values as ggml does. Neither range needs any alignment.
  void (*dequantize)(const uint8_t* from, uint8_t* to, size_t block_count);
};

// Null unless the dtype has blocks that can be dequantized.
const GgmlBlock* FindGgmlBlock(std::string_view name);

}  // namespace tensorkeep
