#include "codec/crc32c.h"

#include <array>

#include "system/cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define TENSORKEEP_CRC_TARGET __attribute__((target("sse4.2,crc32")))
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define TENSORKEEP_CRC_TARGET
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#define TENSORKEEP_CRC_TARGET __attribute__((target("+crc")))
#endif

namespace tensorkeep {
namespace {

constexpr uint32_t kReflectedPolynomial = 0x82f63b78;

using Table = std::array<uint32_t, 256>;

// kTables[n][b] is the register after the byte b and then n zero bytes.
constexpr std::array<Table, 8> kTables = [] {
  std::array<Table, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t state = byte;
    for (Table& table : tables) {
      for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ ((state & 1) * kReflectedPolynomial);
      table[byte] = state;
    }
  }
  return tables;
}();

uint32_t PortableStep(uint32_t state, uint64_t word) {
  word ^= state;
  uint32_t next = 0;
  for (size_t i = 0; i < 8; ++i) next ^= kTables[7 - i][(word >> (8 * i)) & 0xff];
  return next;
}

#ifdef TENSORKEEP_CRC_TARGET

#ifdef __x86_64__
TENSORKEEP_CRC_TARGET inline uint64_t HardwareStep(uint64_t state, const uint8_t* word) {
  return _mm_crc32_u64(state, Load<uint64_t>(word));
}
#else
TENSORKEEP_CRC_TARGET inline uint64_t HardwareStep(uint64_t state, const uint8_t* word) {
  return __crc32cd(static_cast<uint32_t>(state), Load<uint64_t>(word));
}
#endif

constexpr size_t kStripe = 1024;

// Advances a register over kStripe zero bytes. That map is linear, so it splits by input byte.
class StripeShift {
 public:
  StripeShift() {
    for (size_t bit = 0; bit < 32; ++bit) {
      uint32_t image = uint32_t{1} << bit;
      for (size_t i = 0; i < kStripe; i += 8) image = PortableStep(image, 0);
      for (size_t byte = 0; byte < 256; ++byte) {
        if (((byte >> (bit % 8)) & 1) != 0) tables_[bit / 8][byte] ^= image;
      }
    }
  }

  uint64_t operator()(uint64_t state) const {
    return tables_[0][state & 0xff] ^ tables_[1][(state >> 8) & 0xff] ^
           tables_[2][(state >> 16) & 0xff] ^ tables_[3][(state >> 24) & 0xff];
  }

 private:
  std::array<Table, 4> tables_{};
};

// The instruction takes three cycles but can start every cycle, so three stripes run at once.
TENSORKEEP_CRC_TARGET uint32_t Crc32cHardware(Bytes bytes, uint32_t before) {
  static const StripeShift shift;
  uint64_t state = ~before;
  for (; bytes.size() >= 3 * kStripe; bytes = bytes.subspan(3 * kStripe)) {
    uint64_t second = 0;
    uint64_t third = 0;
    for (size_t i = 0; i < kStripe; i += 8) {
      state = HardwareStep(state, bytes.data() + i);
      second = HardwareStep(second, bytes.data() + kStripe + i);
      third = HardwareStep(third, bytes.data() + 2 * kStripe + i);
    }
    state = shift(shift(state) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) state = HardwareStep(state, bytes.data());
  return Crc32cPortable(bytes, ~static_cast<uint32_t>(state));
}

#ifdef __x86_64__

constexpr size_t kFoldBytes = 256;

// x to a power, modulo the polynomial, as the register has it.
constexpr int64_t PowerOfX(size_t power) {
  uint32_t state = 0x80000000;
  for (; power > 0; --power) state = (state >> 1) ^ ((state & 1) * kReflectedPolynomial);
  return state;
}

// Carry-less multiplication moves a block kFoldBytes on, where it is added to the one that is
// there, until only the last block is left. Unlike the stripes, that reads memory in order.
__attribute__((target("avx2,vpclmulqdq"))) uint32_t Crc32cFolded(Bytes bytes, uint32_t before) {
  constexpr size_t kVectors = kFoldBytes / sizeof(__m256i);
  constexpr int64_t kForLow = PowerOfX(8 * kFoldBytes + 31);
  constexpr int64_t kForHigh = PowerOfX(8 * kFoldBytes - 33);
  const __m256i factors = _mm256_set_epi64x(kForHigh, kForLow, kForHigh, kForLow);
  __m256i sums[kVectors];
  std::memcpy(sums, bytes.data(), kFoldBytes);
  sums[0] = _mm256_xor_si256(sums[0], _mm256_set_epi64x(0, 0, 0, ~before));
  for (bytes = bytes.subspan(kFoldBytes); bytes.size() >= kFoldBytes;
       bytes = bytes.subspan(kFoldBytes)) {
    for (size_t i = 0; i < kVectors; ++i) {
      if (i % 2 == 0) PrefetchBeyond(&bytes[i * sizeof(__m256i)]);
      const __m256i moved = _mm256_xor_si256(_mm256_clmulepi64_epi128(sums[i], factors, 0x00),
                                             _mm256_clmulepi64_epi128(sums[i], factors, 0x11));
      sums[i] = _mm256_xor_si256(
          moved, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes.data()) + i));
    }
  }
  std::array<uint8_t, kFoldBytes> last;
  std::memcpy(last.data(), sums, kFoldBytes);
  return Crc32cHardware(bytes, Crc32cHardware(last, ~uint32_t{0}));
}

#endif

#endif

}  // namespace

bool HasHardwareCrc32c() {
#ifdef TENSORKEEP_CRC_TARGET
  return CpuHas(CpuFeature::kCrc32c);
#else
  return false;
#endif
}

uint32_t Crc32cPortable(Bytes bytes, uint32_t before) {
  uint32_t state = ~before;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    state = PortableStep(state, Load<uint64_t>(bytes.data()));
  }
  for (const uint8_t byte : bytes) state = (state >> 8) ^ kTables[0][(state ^ byte) & 0xff];
  return ~state;
}

uint32_t Crc32c(Bytes bytes, uint32_t before) {
#ifdef __x86_64__
  static const bool folds = CpuHas(CpuFeature::kCarrylessMultiply);
  if (folds && bytes.size() >= 4 * kFoldBytes) return Crc32cFolded(bytes, before);
#endif
#ifdef TENSORKEEP_CRC_TARGET
  static const bool hardware = HasHardwareCrc32c();
  if (hardware) return Crc32cHardware(bytes, before);
#endif
  return Crc32cPortable(bytes, before);
}

}  // namespace tensorkeep
