#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace tensorkeep {

static_assert(std::endian::native == std::endian::little,
              "tensors are stored as they lie in memory, which must be little-endian");
static_assert(sizeof(size_t) == 8, "sizes and file offsets share one 64-bit type");

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;

inline Bytes AsBytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

inline MutableBytes AsMutableBytes(std::span<char> text) {
  return {reinterpret_cast<uint8_t*>(text.data()), text.size()};
}

inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Reads a little-endian integer at any alignment.
template <typename T>
T Load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Writes a little-endian integer at any alignment.
template <typename T>
void Store(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Asks for all of a short range at once. It would end before the processor's own prefetching
// begins.
inline void PrefetchIfShort(Bytes bytes) {
  if (bytes.size() > 8 * kKiB) return;
  for (size_t at = 0; at < bytes.size(); at += 64) __builtin_prefetch(&bytes[at]);
}

// Prefetches for a loop that goes through more memory than the cache holds. The processor's own
// prefetching does not look as far, and stops at each page. The address need not be valid.
inline void PrefetchBeyond(const void* place) {
  constexpr uintptr_t kDistance = 4 * kKiB;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + kDistance));
}

constexpr size_t DivideRoundingUp(size_t value, size_t unit) {
  return value / unit + (value % unit == 0 ? 0 : 1);
}

constexpr size_t RoundUp(size_t value, size_t unit) { return DivideRoundingUp(value, unit) * unit; }

constexpr size_t RoundDown(size_t value, size_t unit) { return value / unit * unit; }

}  // namespace tensorkeep
