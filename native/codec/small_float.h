#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tensorkeep {

// A float of 8 or 16 bits, held as those bits. Without `HasInfinity`, the top exponent holds
// numbers too, and only the pattern of all ones is NaN.
template <typename BitsType, int ExponentBits, int MantissaBits, bool HasInfinity = true>
struct SmallFloat {
  using Bits = BitsType;

  static constexpr int kSignAt = ExponentBits + MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int kMinExponent = 1 - kBias;
  static constexpr uint32_t kAllOnes = (1U << kSignAt) - 1;
  // What a number that is too large becomes: infinity, or NaN where there is none.
  static constexpr uint32_t kOverflow =
      HasInfinity ? kAllOnes >> MantissaBits << MantissaBits : kAllOnes;
  static constexpr uint32_t kNan = kOverflow | 1U << (MantissaBits - 1);

  // Exact.
  static float Widen(Bits bits) {
    if constexpr (ExponentBits == 8) {
      return std::bit_cast<float>(uint32_t{bits} << 16);
    } else {
      const uint32_t magnitude = bits & kAllOnes;
      uint32_t wide = (magnitude << (23 - MantissaBits)) + ((127U - kBias) << 23);
      if (magnitude >= kOverflow) {
        wide = HasInfinity && magnitude == kOverflow ? 0x7f800000 : 0x7fc00000;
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
    if (value != value) return static_cast<Bits>(sign | kNan);
    const int exponent = static_cast<int>(wide >> 52 & 0x7ff) - 1023;
    const int kept_exponent = std::max(exponent, kMinExponent);
    const int dropped = std::min(52 - MantissaBits + kept_exponent - exponent, 63);
    const uint64_t mantissa = (wide & ((kOne << 52) - 1)) | kOne << 52;
    const uint64_t rounded =
        (mantissa + (kOne << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped;
    // The mantissa's leading one, and any carry out of it, count into the exponent.
    const uint64_t magnitude =
        (static_cast<uint64_t>(kept_exponent - kMinExponent) << MantissaBits) + rounded;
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
using Float8E4M3Fn = SmallFloat<uint8_t, 4, 3, false>;
using Float8E5M2 = SmallFloat<uint8_t, 5, 2>;

}  // namespace tensorkeep
