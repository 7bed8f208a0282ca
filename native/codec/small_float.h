#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tensorkeep {

// Which patterns of a small float are not numbers.
enum class Specials {
  kIeee,    // The top exponent holds infinity and the NaNs.
  kFn,      // There is no infinity, and only all ones is NaN.
  kFnuz,    // There is no infinity, and the pattern of -0 is NaN.
  kFinite,  // None.
};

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

  // Exact.
  static float Widen(Bits bits) {
    if constexpr (ExponentBits == 8) {
      return std::bit_cast<float>(uint32_t{bits} << 16);
    } else {
      const uint32_t magnitude = bits & kAllOnes;
      uint32_t wide = (magnitude << (23 - MantissaBits)) + ((127U - Bias) << 23);
      if (Kind == Specials::kFnuz ? bits == kNan
                                  : Kind != Specials::kFinite && magnitude >= kOverflow) {
        wide = Kind == Specials::kIeee && magnitude == kOverflow ? 0x7f800000 : 0x7fc00000;
      } else if (magnitude >> MantissaBits == 0) {
        constexpr auto kUnit =
            std::bit_cast<float>(uint32_t{127 + kMinExponent - MantissaBits} << 23);
        wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * kUnit);
      }
      return std::bit_cast<float>(wide | uint32_t{bits} >> kSignAt << 31);
    }
  }

  // Rounds once, to nearest even.
  static Bits Narrow(double value) {
    constexpr uint64_t kOne = 1;
    const auto wide = std::bit_cast<uint64_t>(value);
    const uint64_t sign = wide >> 63 << kSignAt;
    if (value != value)
      return static_cast<Bits>(Kind == Specials::kFinite ? sign ^ kSign : sign | kNan);
    const int exponent = static_cast<int>(wide >> 52 & 0x7ff) - 1023;
    const int kept_exponent = std::max(exponent, kMinExponent);
    const int dropped = std::min(52 - MantissaBits + kept_exponent - exponent, 63);
    const uint64_t mantissa = (wide & ((kOne << 52) - 1)) | kOne << 52;
    const uint64_t rounded =
        (mantissa + (kOne << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped;
    // The mantissa's leading one, and any carry out of it, count into the exponent.
    const uint64_t magnitude =
        (static_cast<uint64_t>(kept_exponent - kMinExponent) << MantissaBits) + rounded;
    if (Kind == Specials::kFnuz && magnitude == 0) return 0;
    return static_cast<Bits>(sign | std::min<uint64_t>(magnitude, kOverflow));
  }

  // The same. For bfloat16, in a form that compilers turn into vector code.
  static Bits Narrow(float value) {
    if constexpr (ExponentBits == 8) {
      const auto wide = std::bit_cast<uint32_t>(value);
      const uint32_t rounded = wide + 0x7fff + (wide >> 16 & 1);
      const bool is_nan = static_cast<int32_t>(wide & 0x7fffffff) > 0x7f800000;
      return static_cast<Bits>((is_nan ? (wide & 0x80000000) | kNan << 16 : rounded) >> 16);
    } else {
      return Narrow(static_cast<double>(value));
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
    if (bits == 0) return 0x1p-127F;
    return std::bit_cast<float>(bits == kNan ? 0x7fc00000U : uint32_t{bits} << 23);
  }

  // To the nearest, and up from half-way. Below 2^-126 ml_dtypes always rounds up, and so does
  // this.
  static Bits Narrow(double value) {
    if (!(value > 0)) return kNan;
    if (value < 0x1p-126) return value > 0x1p-127 ? 1 : 0;
    const uint64_t exponent = (std::bit_cast<uint64_t>(value) + (uint64_t{1} << 51)) >> 52;
    return static_cast<Bits>(std::min<uint64_t>(exponent - 1023 + 127, kNan));
  }
};

}  // namespace tensorkeep
