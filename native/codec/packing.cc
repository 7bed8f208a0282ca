#include "codec/packing.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "codec/cast.h"

namespace tensorkeep {
namespace {

void UnpackBits(const uint8_t* from, size_t bits, size_t first_bit, size_t count, uint8_t* to) {
  const unsigned mask = (1U << bits) - 1;
  for (size_t i = 0, at = first_bit; i < count; ++i, at += bits) {
    const unsigned pair = at % 8 + bits > 8 ? Load<uint16_t>(from + at / 8) : from[at / 8];
    to[i] = static_cast<uint8_t>(pair >> at % 8 & mask);
  }
}

// As Math.round does it, with halves going up.
int32_t RoundToInt32(double value) {
  const double below = std::floor(value);
  const double rounded = value - below >= 0.5 ? below + 1 : below;
  return rounded == rounded ? static_cast<int32_t>(std::clamp(rounded, -0x1p31, 0x1p31 - 1)) : 0;
}

}  // namespace

Packing::Kind Packing::KindNamed(std::string_view name) {
  return Named<Kind>(name, std::array{"none", "bits", "float16", "scaledFloat32", "scaledInt32"});
}

void Packing::Unpack(const uint8_t* from, size_t first_bit, size_t count, uint8_t* to) const {
  if (kind == Kind::kBits) return UnpackBits(from, bits, first_bit, count, to);
  if (kind == Kind::kFloat16) return Cast("float16", "float32").Run(from, to, count);
  for (size_t i = 0; i < count; ++i) {
    // JavaScript rounds the product before it adds. A fused multiply-add would not.
    const volatile double product = scale * (bits == 8 ? from[i] : Load<uint16_t>(from + 2 * i));
    if (kind == Kind::kScaledInt32) {
      Store(to + 4 * i, RoundToInt32(product + offset));
    } else {
      Store(to + 4 * i, static_cast<float>(product + offset));
    }
  }
}

void PackBits(const uint8_t* from, size_t count, size_t bits, size_t first_bit, uint8_t* to) {
  const unsigned mask = (1U << bits) - 1;
  for (size_t i = 0, at = first_bit; i < count; ++i, at += bits) {
    const unsigned pair = (from[i] & mask) << at % 8;
    to[at / 8] |= static_cast<uint8_t>(pair);
    if (at % 8 + bits > 8) to[at / 8 + 1] |= static_cast<uint8_t>(pair >> 8);
  }
}

}  // namespace tensorkeep
