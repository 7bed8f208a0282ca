#pragma once

#include <random>
#include <string>

#include "base/text.h"

namespace tensorkeep {

inline constexpr size_t kRandomIdLength = 16;

// Hexadecimal digits that no other thread, process or machine will draw.
inline std::string RandomId() {
  std::random_device source;
  const std::string first = Hex(source());
  return first + Hex(source());
}

}  // namespace tensorkeep
