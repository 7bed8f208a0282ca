#pragma once

#include <cstdint>

namespace tensorkeep {

// A CrcPolynomial does arithmetic modulo itself, as a CRC's register has it: x^0 is the top bit.
struct CrcPolynomial {
  constexpr uint32_t TimesX(uint32_t value) const { return (value >> 1) ^ ((value & 1) * bits); }

  constexpr uint32_t Product(uint32_t a, uint32_t b) const {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = TimesX(b)) product ^= (a >> 31) * b;
    return product;
  }

  constexpr uint32_t PowerOfX(uint64_t exponent) const {
    uint32_t power = 0x80000000;
    for (uint32_t square = power >> 1; exponent > 0; exponent >>= 1) {
      if ((exponent & 1) != 0) power = Product(power, square);
      square = Product(square, square);
    }
    return power;
  }

  uint32_t bits;
};

inline constexpr CrcPolynomial kCrc32Polynomial{0xedb88320};
inline constexpr CrcPolynomial kCrc32cPolynomial{0x82f63b78};

}  // namespace tensorkeep
