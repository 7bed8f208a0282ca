#include "codec/crc32.h"

#include <array>

#include "base/error.h"
#include "codec/host_zlib.h"
#include "system/cpu.h"
#include "vector/crc_polynomial.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorkeep {
namespace {

uint32_t ZlibCrc32(Bytes bytes, uint32_t before) {
  if (bytes.empty()) return before;  // For a null pointer, zlib would start afresh.
  return static_cast<uint32_t>(
      HostZlib().checksum(before, bytes.data(), static_cast<uInt>(bytes.size())));
}

#ifdef __x86_64__

constexpr size_t kZipFoldBytes = 128;

// Node's zlib uses no special instructions for this on x64, so all but the last few bytes are
// folded first. The method is that of vector::Kernels::fold_crc32c, with vectors that more
// processors can multiply.
__attribute__((target("pclmul"))) uint32_t Crc32Folded(Bytes bytes, uint32_t before) {
  constexpr size_t kVectors = kZipFoldBytes / sizeof(__m128i);
  constexpr int64_t kForLow = kCrc32Polynomial.PowerOfX(8 * kZipFoldBytes + 31);
  constexpr int64_t kForHigh = kCrc32Polynomial.PowerOfX(8 * kZipFoldBytes - 33);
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
  return ZlibCrc32(bytes, ZlibCrc32(last, ~uint32_t{0}));
}

#endif

}  // namespace

uint32_t Crc32(Bytes bytes, uint32_t before) {
#ifdef __x86_64__
  static const bool folds = CpuHas(CpuFeature::kNarrowCarrylessMultiply);
  if (folds && bytes.size() >= 2 * kZipFoldBytes) return Crc32Folded(bytes, before);
#endif
  return ZlibCrc32(bytes, before);
}

void Crc32Check::Add(uint64_t offset, Bytes part) {
  // The CRC of all is the XOR of those of the parts, each moved up by the bits that follow it.
  // zlib has this in crc32_combine, but under another name and with other lengths on each system.
  crc32_ ^= kCrc32Polynomial.Product(Crc32(part),
                                     kCrc32Polynomial.PowerOfX(8 * (size_ - offset - part.size())));
  if ((seen_ += part.size()) == size_ && crc32_ != expected_)
    throw Corrupt("it does not match its checksum, ", Hex(expected_));
}

}  // namespace tensorkeep
