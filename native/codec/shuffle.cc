#include "codec/shuffle.h"

#include <algorithm>
#include <array>

#include "system/cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define TENSORKEEP_VECTOR_TARGET __attribute__((target("avx2")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TENSORKEEP_VECTOR_TARGET
#endif

namespace tensorkeep {
namespace {

#ifdef TENSORKEEP_VECTOR_TARGET

// Each instruction set supplies a load, a store, Unzip (the even and the odd bytes of two vectors)
// and its inverse, Zip.
#ifdef __x86_64__

using Vector = __m256i;

// AVX2 packs and unpacks within 128-bit halves. Swapping the middle quarters makes up for that.
constexpr int kSwapMiddle = 0b11'01'10'00;

TENSORKEEP_VECTOR_TARGET inline Vector LoadVector(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const Vector*>(from));
}

TENSORKEEP_VECTOR_TARGET inline void StoreVector(uint8_t* to, Vector value) {
  _mm256_storeu_si256(reinterpret_cast<Vector*>(to), value);
}

TENSORKEEP_VECTOR_TARGET inline void Unzip(Vector a, Vector b, Vector& even, Vector& odd) {
  const Vector low = _mm256_set1_epi16(0xff);
  even = _mm256_permute4x64_epi64(
      _mm256_packus_epi16(_mm256_and_si256(a, low), _mm256_and_si256(b, low)), kSwapMiddle);
  odd = _mm256_permute4x64_epi64(
      _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8)), kSwapMiddle);
}

TENSORKEEP_VECTOR_TARGET inline void Zip(Vector even, Vector odd, Vector& a, Vector& b) {
  even = _mm256_permute4x64_epi64(even, kSwapMiddle);
  odd = _mm256_permute4x64_epi64(odd, kSwapMiddle);
  a = _mm256_unpacklo_epi8(even, odd);
  b = _mm256_unpackhi_epi8(even, odd);
}

#else

using Vector = uint8x16_t;

inline Vector LoadVector(const uint8_t* from) { return vld1q_u8(from); }

inline void StoreVector(uint8_t* to, Vector value) { vst1q_u8(to, value); }

inline void Unzip(Vector a, Vector b, Vector& even, Vector& odd) {
  even = vuzp1q_u8(a, b);
  odd = vuzp2q_u8(a, b);
}

inline void Zip(Vector even, Vector odd, Vector& a, Vector& b) {
  a = vzip1q_u8(even, odd);
  b = vzip2q_u8(even, odd);
}

#endif

// log2(kWidth) rounds of Unzip turn kWidth vectors of elements into one vector per plane.
// Returns how many elements it did.
template <size_t kWidth>
TENSORKEEP_VECTOR_TARGET size_t SplitVectors(const uint8_t* elements, size_t count, Planes planes) {
  std::array<uint8_t*, kWidth> to;  // A local copy, which the stores cannot alias.
  std::copy_n(planes.begin(), kWidth, to.begin());
  const size_t whole = RoundDown(count, sizeof(Vector));
  for (size_t at = 0; at < whole; at += sizeof(Vector)) {
    Vector now[kWidth];
    for (size_t i = 0; i < kWidth; ++i) {
      PrefetchBeyond(elements + at * kWidth + i * sizeof(Vector));
      PrefetchBeyond(to[i] + at);
      now[i] = LoadVector(elements + at * kWidth + i * sizeof(Vector));
    }
    for (size_t round = 1; round < kWidth; round *= 2) {
      Vector next[kWidth];
      for (size_t i = 0; i < kWidth / 2; ++i) {
        Unzip(now[2 * i], now[2 * i + 1], next[i], next[i + kWidth / 2]);
      }
      for (size_t i = 0; i < kWidth; ++i) now[i] = next[i];
    }
    for (size_t i = 0; i < kWidth; ++i) StoreVector(to[i] + at, now[i]);
  }
  return whole;
}

template <size_t kWidth>
TENSORKEEP_VECTOR_TARGET size_t JoinVectors(ConstPlanes planes, size_t count, uint8_t* elements) {
  std::array<const uint8_t*, kWidth> from;
  std::copy_n(planes.begin(), kWidth, from.begin());
  const size_t whole = RoundDown(count, sizeof(Vector));
  for (size_t at = 0; at < whole; at += sizeof(Vector)) {
    Vector now[kWidth];
    for (size_t i = 0; i < kWidth; ++i) {
      PrefetchBeyond(elements + at * kWidth + i * sizeof(Vector));
      PrefetchBeyond(from[i] + at);
      now[i] = LoadVector(from[i] + at);
    }
    for (size_t round = 1; round < kWidth; round *= 2) {
      Vector next[kWidth];
      for (size_t i = 0; i < kWidth / 2; ++i) {
        Zip(now[i], now[i + kWidth / 2], next[2 * i], next[2 * i + 1]);
      }
      for (size_t i = 0; i < kWidth; ++i) now[i] = next[i];
    }
    for (size_t i = 0; i < kWidth; ++i) {
      StoreVector(elements + at * kWidth + i * sizeof(Vector), now[i]);
    }
  }
  return whole;
}

#endif

}  // namespace

bool HasVectorShuffle() { return CpuHas(CpuFeature::kVectors); }

void SplitPlanesPortable(const uint8_t* elements, size_t first, size_t count, Planes planes) {
  const size_t width = planes.size();
  for (size_t p = 0; p < width; ++p) {
    uint8_t* const plane = planes[p];
    for (size_t i = first; i < count; ++i) plane[i] = elements[i * width + p];
  }
}

void JoinPlanesPortable(ConstPlanes planes, size_t first, size_t count, uint8_t* elements) {
  const size_t width = planes.size();
  for (size_t p = 0; p < width; ++p) {
    const uint8_t* const plane = planes[p];
    for (size_t i = first; i < count; ++i) elements[i * width + p] = plane[i];
  }
}

void SplitPlanes(const uint8_t* elements, size_t count, Planes planes) {
  if (planes.size() == 1) {
    std::copy_n(elements, count, planes[0]);
    return;
  }
  size_t done = 0;
#ifdef TENSORKEEP_VECTOR_TARGET
  if (HasVectorShuffle()) {
    if (planes.size() == 2) done = SplitVectors<2>(elements, count, planes);
    if (planes.size() == 4) done = SplitVectors<4>(elements, count, planes);
    if (planes.size() == 8) done = SplitVectors<8>(elements, count, planes);
  }
#endif
  SplitPlanesPortable(elements, done, count, planes);
}

void JoinPlanes(ConstPlanes planes, size_t count, uint8_t* elements) {
  if (planes.size() == 1) {
    std::copy_n(planes[0], count, elements);
    return;
  }
  size_t done = 0;
#ifdef TENSORKEEP_VECTOR_TARGET
  if (HasVectorShuffle()) {
    if (planes.size() == 2) done = JoinVectors<2>(planes, count, elements);
    if (planes.size() == 4) done = JoinVectors<4>(planes, count, elements);
    if (planes.size() == 8) done = JoinVectors<8>(planes, count, elements);
  }
#endif
  JoinPlanesPortable(planes, done, count, elements);
}

}  // namespace tensorkeep
