#include "codec/crc32.h"

#include <array>

#include "system/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorkeep {

#ifdef __x86_64__
namespace {

constexpr size_t kZipFoldBytes = 128;

// x to a power, modulo zip's polynomial, as the register has it.
constexpr int64_t ZipPowerOfX(size_t power) {
  uint32_t state = 0x80000000;
  for (; power > 0; --power) state = (state >> 1) ^ ((state & 1) * 0xedb88320);
  return state;
}

// The method of Crc32cFolded, with the narrower vectors that more processors can multiply.
__attribute__((target("pclmul"))) uint32_t Crc32Folded(Bytes bytes, uint32_t before,
                                                       Crc32Function plain) {
  constexpr size_t kVectors = kZipFoldBytes / sizeof(__m128i);
  constexpr int64_t kForLow = ZipPowerOfX(8 * kZipFoldBytes + 31);
  constexpr int64_t kForHigh = ZipPowerOfX(8 * kZipFoldBytes - 33);
  const __m128i factors = _mm_set_epi64x(kForHigh, kForLow);
  __m128i sums[kVectors];
  std::memcpy(sums, bytes.data(), kZipFoldBytes);
  sums[0] = _mm_xor_si128(sums[0], _mm_set_epi64x(0, ~before));
  for (bytes = bytes.subspan(kZipFoldBytes); bytes.size() >= kZipFoldBytes;
       bytes = bytes.subspan(kZipFoldBytes)) {
    for (size_t i = 0; i < kVectors; ++i) {
      const __m128i moved = _mm_xor_si128(_mm_clmulepi64_si128(sums[i], factors, 0x00),
                                          _mm_clmulepi64_si128(sums[i], factors, 0x11));
      sums[i] =
          _mm_xor_si128(moved, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data()) + i));
    }
  }
  std::array<uint8_t, kZipFoldBytes> last;
  std::memcpy(last.data(), sums, kZipFoldBytes);
  const uint32_t folded = plain(last, ~uint32_t{0});
  return bytes.empty() ? folded : plain(bytes, folded);
}

}  // namespace
#endif

uint32_t Crc32(Bytes bytes, uint32_t before, Crc32Function plain) {
#ifdef __x86_64__
  static const bool folds = CpuHas(CpuFeature::kNarrowCarrylessMultiply);
  if (folds && bytes.size() >= 2 * kZipFoldBytes) return Crc32Folded(bytes, before, plain);
#endif
  return bytes.empty() ? before : plain(bytes, before);
}

}  // namespace tensorkeep
