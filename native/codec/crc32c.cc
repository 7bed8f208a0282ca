#include "codec/crc32c.h"

#include <algorithm>
#include <array>

#include "slicing/stream_copy.h"
#include "system/cpu.h"
#include "vector/crc_polynomial.h"
#include "vector/kernels.h"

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

using Table = std::array<uint32_t, 256>;

// kTables[n][b] is the register after the byte b and then n zero bytes.
constexpr std::array<Table, 8> kTables = [] {
  std::array<Table, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t state = byte;
    for (Table& table : tables) {
      for (int bit = 0; bit < 8; ++bit) state = kCrc32cPolynomial.TimesX(state);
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

#endif

// Unlike the stripes, folding reads memory in order, and can copy it in the same loop.
uint32_t Crc32cFolded(Bytes bytes, uint32_t before, uint8_t* copy) {
  std::array<uint8_t, vector::kFoldBytes> folded;
  vector::Fastest().fold_crc32c(bytes, ~before, folded.data(), copy);
  return Crc32c(folded, ~uint32_t{0});
}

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
  if (bytes.size() >= 4 * vector::kFoldBytes && vector::Fastest().fold_crc32c != nullptr) {
    const size_t folded = RoundDown(bytes.size(), vector::kFoldBytes);
    before = Crc32cFolded(bytes.first(folded), before, nullptr);
    bytes = bytes.subspan(folded);
  }
#ifdef TENSORKEEP_CRC_TARGET
  static const bool hardware = HasHardwareCrc32c();
  if (hardware) return Crc32cHardware(bytes, before);
#endif
  return Crc32cPortable(bytes, before);
}

uint32_t CopyWithCrc32c(Bytes bytes, uint8_t* to, uint32_t before) {
  constexpr size_t kPart = 6 * kKiB;  // Stays in the first-level cache.
  const auto copy_cached = [&](size_t size) {
    std::copy_n(bytes.data(), size, to);
    before = Crc32c(bytes.first(size), before);
  };
  const auto skip = [&](size_t size) {
    bytes = bytes.subspan(size);
    to += size;
  };
  if (bytes.size() >= kPart) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % 64;
    copy_cached(head);
    skip(head);
    if (vector::Fastest().fold_crc32c != nullptr) {
      const size_t folded = RoundDown(bytes.size(), vector::kFoldBytes);
      before = Crc32cFolded(bytes.first(folded), before, to);
      skip(folded);
    }
    for (; bytes.size() >= kPart; skip(kPart)) {
      StreamCopy(to, bytes.data(), kPart);
      before = Crc32c(bytes.first(kPart), before);
    }
  }
  copy_cached(bytes.size());
  return before;
}

uint32_t CombineCrc32c(uint32_t first, uint32_t second, uint32_t second_size) {
  // powers[i][n] is x to the number of bits in n * 256^i bytes.
  static const std::array<Table, 4> powers = [] {
    std::array<Table, 4> tables{};
    for (size_t i = 0; i < tables.size(); ++i) {
      const uint32_t step = kCrc32cPolynomial.PowerOfX(uint64_t{8} << (8 * i));
      tables[i][0] = kCrc32cPolynomial.PowerOfX(0);
      for (size_t n = 1; n < 256; ++n)
        tables[i][n] = kCrc32cPolynomial.Product(tables[i][n - 1], step);
    }
    return tables;
  }();
  for (size_t i = 0; second_size != 0; ++i, second_size >>= 8)
    first = kCrc32cPolynomial.Product(powers[i][second_size & 0xff], first);
  return first ^ second;
}

}  // namespace tensorkeep
