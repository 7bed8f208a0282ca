#pragma once

#include <algorithm>
#include <optional>
#include <random>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"

namespace tensorkeep {

using Data = std::vector<uint8_t>;

inline Data Noise(size_t size, uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  Data data(size);
  for (uint8_t& byte : data) byte = static_cast<uint8_t>(random());
  return data;
}

// `count` elements of type T, the i-th of which is make(i).
template <typename T, typename Make>
Data Elements(size_t count, Make make) {
  Data data(count * sizeof(T));
  for (size_t i = 0; i < count; ++i) Store(&data[i * sizeof(T)], static_cast<T>(make(i)));
  return data;
}

inline Data Weights(size_t count, uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, 0.02F);
  return Elements<float>(count, [&](size_t) { return normal(random); });
}

// The code of the Error that `call` throws, if it throws one.
template <typename Call>
std::optional<Code> CodeOf(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

}  // namespace tensorkeep
