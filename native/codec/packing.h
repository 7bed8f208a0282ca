#pragma once

#include <string_view>

#include "base/bytes.h"

namespace tensorkeep {

// How elements are stored in fewer bits than they have in memory. They follow each other with no
// gaps, from the lowest bit of each byte up.
struct Packing {
  enum class Kind {
    kNone,
    kBits,     // The low bits of a byte.
    kFloat16,  // A float16 that stands for a float32.
    // An unsigned number n of 8 or 16 bits that stands for n * scale + offset, as in TensorFlow.js.
    kScaledFloat32,
    kScaledInt32,
  };

  // Throws kUnsupported for a name that is not known.
  static Kind KindNamed(std::string_view name);

  Kind kind = Kind::kNone;
  size_t bits = 0;
  double scale = 1;
  double offset = 0;

  // `first_bit` is where the first of the elements starts in the first byte.
  void Unpack(const uint8_t* from, size_t first_bit, size_t count, uint8_t* to) const;
};

// The reverse of Unpack for kBits. `to` must hold zeros.
void PackBits(const uint8_t* from, size_t count, size_t bits, size_t first_bit, uint8_t* to);

}  // namespace tensorkeep
