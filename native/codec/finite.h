#pragma once

#include <cstdint>
#include <string_view>

#include "base/bytes.h"

namespace tensorkeep {

// The kinds of number that occur among some, as a set of these bits. Steps record it.
using NumberKinds = uint8_t;
inline constexpr NumberKinds kFiniteNumbers = 1;
inline constexpr NumberKinds kMinusInfinities = 2;
inline constexpr NumberKinds kPlusInfinities = 4;
inline constexpr NumberKinds kNans = 8;

// Looks for NaN and infinity among the elements of one dtype. Immutable, and so thread-safe.
class FiniteCheck {
 public:
  FiniteCheck() = default;

  // `dtype` is Zarr's name. Integers, and floats that have neither value, are always finite.
  explicit FiniteCheck(std::string_view dtype);

  // `elements` need no alignment.
  NumberKinds Of(Bytes elements) const;

 private:
  // In each number of a 64-bit word, the bits just below the sign that are all set in NaN and
  // infinity.
  uint64_t mask_ = 0;
  // The only NaN of an 8-bit float that has no such bits.
  uint8_t nan_byte_ = 0;
};

}  // namespace tensorkeep
