#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

namespace tensorkeep {

// Which patterns of a small float are not numbers.
enum class Specials {
  kIeee,    // The top exponent holds infinity and the NaNs.
  kFn,      // There is no infinity, and only all ones is NaN.
  kFnuz,    // There is no infinity, and the pattern of -0 is NaN.
  kFinite,  // None.
};

// A choice without a branch, so that compilers turn the loops over these functions into vector
// code.
template <typename Word>
constexpr Word Select(bool condition, Word if_true, Word if_false) {
  const Word mask = Word{0} - static_cast<Word>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// A float that rounds to a small float as the double itself would: its last bit stands for all that
// were cut off.
inline float FloatRoundedToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const int64_t excess =
      std::bit_cast<int64_t>(static_cast<double>(nearest)) - std::bit_cast<int64_t>(value);
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - uint32_t{excess > 0};
  return std::bit_cast<float>(truncated | uint32_t{excess != 0});
}

// A float of up to 16 bits, held in the lowest of its `BitsType`.
template <typename BitsType, int ExponentBits, int MantissaBits, Specials Kind = Specials::kIeee,
          int Bias = (1 << (ExponentBits - 1)) - 1>
struct SmallFloat {
  using Bits = BitsType;

  static constexpr int kSignAt = ExponentBits + MantissaBits;
  static constexpr int kMinExponent = 1 - Bias;
  static constexpr uint32_t kSign = 1U << kSignAt;
  static constexpr uint32_t kAllOnes = kSign - 1;
  // What a number that is too large becomes: infinity, or else NaN, or else the largest number.
  static constexpr uint32_t kOverflow = Kind == Specials::kIeee
                                            ? kAllOnes >> MantissaBits << MantissaBits
                                            : (Kind == Specials::kFnuz ? kSign : kAllOnes);
  static constexpr uint32_t kNan =
      Kind == Specials::kIeee ? kOverflow | 1U << (MantissaBits - 1) : kOverflow;

  static constexpr bool kHasInfinity = Kind == Specials::kIeee;
  static constexpr bool kHasNan = Kind != Specials::kFinite;
  static constexpr Bits kHighest = kHasNan ? kOverflow - 1 : kAllOnes;

  // Exact.
  static float Widen(Bits bits) {
    if constexpr (ExponentBits == 8) {
      return std::bit_cast<float>(uint32_t{bits} << 16);
    } else {
      const uint32_t magnitude = bits & kAllOnes;
      constexpr auto kUnit =
          std::bit_cast<float>(uint32_t{127 + kMinExponent - MantissaBits} << 23);
      const auto subnormal =
          std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * kUnit);
      const uint32_t normal = (magnitude << (23 - MantissaBits)) + ((127U - Bias) << 23);
      const uint32_t special =
          Kind == Specials::kIeee && magnitude == kOverflow ? 0x7f800000 : 0x7fc00000;
      const bool is_special = Kind == Specials::kFnuz
                                  ? bits == kNan
                                  : Kind != Specials::kFinite && magnitude >= kOverflow;
      const uint32_t wide =
          Select(is_special, special, Select(magnitude >> MantissaBits == 0, subnormal, normal));
      return std::bit_cast<float>(wide | uint32_t{bits} >> kSignAt << 31);
    }
  }

  // These round once, to nearest even.
  static Bits Narrow(double value) { return Narrow(FloatRoundedToOdd(value)); }
  static Bits Narrow(float value) {
    using Word = uint32_t;
    constexpr int kLastBit = 31;
    constexpr int kFraction = std::numeric_limits<float>::digits - 1;
    constexpr int kWideBias = std::numeric_limits<float>::max_exponent - 1;
    constexpr Word kOne = 1;
    const auto wide = std::bit_cast<Word>(value);
    const Word sign = wide >> kLastBit << kSignAt;
    const Word absolute = wide << 1 >> 1;
    const bool is_nan = absolute > Word{2 * kWideBias + 1} << kFraction;
    const Word nan = Kind == Specials::kFinite ? sign ^ kSign : sign | kNan;
    if constexpr (kWideBias == Bias) {
      // The exponents agree, so the rounding is the same for all numbers.
      constexpr int kDropped = kFraction - MantissaBits;
      const Word rounded =
          (wide + (kOne << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
      return static_cast<Bits>(Select(is_nan, nan, rounded));
    } else {
      const int exponent = static_cast<int>(absolute >> kFraction) - kWideBias;
      const int kept_exponent = std::max(exponent, kMinExponent);
      const int dropped = std::min(kFraction - MantissaBits + kept_exponent - exponent, kLastBit);
      const Word mantissa = (wide & ((kOne << kFraction) - 1)) | kOne << kFraction;
      const Word rounded =
          (mantissa + (kOne << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped;
      // The mantissa's leading one, and any carry out of it, count into the exponent.
      const Word magnitude =
          (static_cast<Word>(kept_exponent - kMinExponent) << MantissaBits) + rounded;
      const Word number = sign | std::min<Word>(magnitude, kOverflow);
      return static_cast<Bits>(
          Select(is_nan, nan, Select(Kind == Specials::kFnuz && magnitude == 0, Word{0}, number)));
    }
  }
};

using Float16 = SmallFloat<uint16_t, 5, 10>;
using BFloat16 = SmallFloat<uint16_t, 8, 7>;

// float8_e8m0fnu: a power of two, with no sign and no zero.
struct PowerOfTwo {
  using Bits = uint8_t;
  static constexpr Bits kNan = 255;

  static float Widen(Bits bits) {
    const uint32_t wide = uint32_t{bits} << 23;
    // The half of the lowest exponent is 2^-127, and that of the highest makes a NaN.
    return std::bit_cast<float>(wide | Select(bits == 0 || bits == kNan, 1U << 22, 0U));
  }

  // To the nearest, and up from half-way. Below 2^-126 ml_dtypes always rounds up, and so does
  // this. Zero underflows to the lowest number.
  static Bits Narrow(double value) {
    if (!(value >= 0)) return kNan;
    if (value < 0x1p-126) return value > 0x1p-127 ? 1 : 0;
    const uint64_t exponent = (std::bit_cast<uint64_t>(value) + (uint64_t{1} << 51)) >> 52;
    return static_cast<Bits>(std::min<uint64_t>(exponent - 1023 + 127, kNan));
  }

  static Bits Narrow(float value) {
    constexpr uint32_t kHalf = 1U << 22;
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t exponent = Select(wide == kHalf || wide << 1 == 0, 0U, (wide + kHalf) >> 23);
    return static_cast<Bits>(
        Select(wide >= 0x7f800000U && wide << 1 != 0, uint32_t{kNan}, exponent));
  }
};

}  // namespace tensorkeep
