#include "codec/finite.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "system/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorkeep {
namespace {

struct FloatRow {
  std::string_view dtype;
  uint64_t mask;
  uint8_t nan_byte = 0;
};

constexpr std::array<FloatRow, 14> kFloats = {{
    {"float64", 0x7ff0'0000'0000'0000},
    {"complex128", 0x7ff0'0000'0000'0000},
    {"float32", 0x7f80'0000'7f80'0000},
    {"complex64", 0x7f80'0000'7f80'0000},
    {"bfloat16", 0x7f80'7f80'7f80'7f80},
    {"float16", 0x7c00'7c00'7c00'7c00},
    {"float8_e5m2", 0x7c7c'7c7c'7c7c'7c7c},
    {"float8_e4m3", 0x7878'7878'7878'7878},
    {"float8_e3m4", 0x7070'7070'7070'7070},
    {"float8_e4m3fn", 0x7f7f'7f7f'7f7f'7f7f},
    {"float8_e4m3fnuz", 0, 0x80},
    {"float8_e4m3b11fnuz", 0, 0x80},
    {"float8_e5m2fnuz", 0, 0x80},
    {"float8_e8m0fnu", 0, 0xff},
}};

// The union of `(word & mask) + addend` over all words. A sum carries into a number's sign only if
// its masked bits reach a threshold, so one loop serves every width.
uint64_t CarriesPortable(Bytes bytes, uint64_t mask, uint64_t addend) {
  uint64_t carries = 0;
  size_t at = 0;
  for (; at + 8 <= bytes.size(); at += 8) carries |= (Load<uint64_t>(&bytes[at]) & mask) + addend;
  std::array<uint8_t, 8> last{};
  std::ranges::copy(bytes.subspan(at), last.begin());
  return carries | ((Load<uint64_t>(last.data()) & mask) + addend);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) uint64_t CarriesAvx2(Bytes bytes, uint64_t mask, uint64_t addend) {
  constexpr size_t kVectors = 4;
  constexpr size_t kStride = kVectors * sizeof(__m256i);
  const __m256i masks = _mm256_set1_epi64x(static_cast<int64_t>(mask));
  const __m256i addends = _mm256_set1_epi64x(static_cast<int64_t>(addend));
  __m256i carries = _mm256_setzero_si256();
  size_t at = 0;
  for (; at + kStride <= bytes.size(); at += kStride) {
    const auto* const words = reinterpret_cast<const __m256i*>(&bytes[at]);
    __m256i sums[kVectors];
    for (size_t i = 0; i < kVectors; ++i)
      sums[i] = _mm256_add_epi64(_mm256_and_si256(_mm256_loadu_si256(words + i), masks), addends);
    carries = _mm256_or_si256(carries, _mm256_or_si256(_mm256_or_si256(sums[0], sums[1]),
                                                       _mm256_or_si256(sums[2], sums[3])));
  }
  std::array<uint64_t, 4> parts;
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(parts.data()), carries);
  return parts[0] | parts[1] | parts[2] | parts[3] |
         CarriesPortable(bytes.subspan(at), mask, addend);
}
#endif

uint64_t Carries(Bytes bytes, uint64_t mask, uint64_t addend) {
#ifdef __x86_64__
  if (CpuHas(CpuFeature::kVectors)) return CarriesAvx2(bytes, mask, addend);
#endif
  return CarriesPortable(bytes, mask, addend);
}

}  // namespace

FiniteCheck::FiniteCheck(std::string_view dtype) {
  for (const FloatRow& row : kFloats) {
    if (row.dtype != dtype) continue;
    mask_ = row.mask;
    nan_byte_ = row.nan_byte;
  }
}

Finiteness FiniteCheck::Of(Bytes elements) const {
  if (nan_byte_ != 0 && !elements.empty()) {
    return std::memchr(elements.data(), nan_byte_, elements.size()) == nullptr ? Finiteness::kFinite
                                                                               : Finiteness::kNan;
  }
  if (mask_ == 0) return Finiteness::kFinite;
  const uint64_t lowest = mask_ & ~(mask_ << 1);
  const uint64_t signs = mask_ + lowest;
  if ((Carries(elements, mask_, lowest) & signs) == 0) return Finiteness::kFinite;
  // NaN is whatever lies above infinity. A dtype whose mask has all of its bits has no infinity.
  const uint64_t ones = (signs << 1) | 1;
  const bool has_nan = lowest == ones || (Carries(elements, ~signs, lowest - ones) & signs) != 0;
  return has_nan ? Finiteness::kNan : Finiteness::kInfinite;
}

}  // namespace tensorkeep
