#include "codec/fingerprint.h"

#include <algorithm>
#include <random>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "system/cpu.h"

namespace tensorkeep {
namespace {

constexpr size_t kBlock = 4096;
constexpr size_t kStep = 32;  // Input is padded with zeros to a multiple of this.
constexpr size_t kLanes = std::tuple_size_v<Fingerprint>;
constexpr size_t kKeyShift = kStep / 4;  // In words, from one lane to the next.

struct alignas(64) Key : std::array<uint32_t, kBlock / 4 + kLanes * kKeyShift> {};
using Hash = Fingerprint (*)(Bytes, const Key&);

// One for each level: each shrinks its input 128 times.
const std::array<Key, 3>& Keys() {
  static const std::array<Key, 3> keys = [] {
    std::random_device source;
    std::array<Key, 3> drawn;
    for (Key& key : drawn) std::ranges::generate(key, std::ref(source));
    return drawn;
  }();
  return keys;
}

Fingerprint HashPortable(Bytes block, const Key& key) {
  Fingerprint sums{};
  for (size_t word = 0; word < block.size() / 4; word += 2) {
    const auto first = Load<uint32_t>(&block[4 * word]);
    const auto second = Load<uint32_t>(&block[4 * word + 4]);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const uint32_t* keys = &key[word + lane * kKeyShift];
      sums[lane] += uint64_t{first + keys[0]} * uint64_t{second + keys[1]};
    }
  }
  return sums;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) Fingerprint HashAvx2(Bytes block, const Key& key) {
  const auto* keys = reinterpret_cast<const __m256i*>(key.data());
  const auto* words = reinterpret_cast<const __m256i*>(block.data());
  __m256i sums[kLanes] = {};
  for (size_t i = 0; i < block.size() / kStep; ++i) {
    PrefetchBeyond(words + i);
    const __m256i input = _mm256_loadu_si256(words + i);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const __m256i keyed = _mm256_add_epi32(input, _mm256_load_si256(keys + i + lane));
      sums[lane] =
          _mm256_add_epi64(sums[lane], _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
    }
  }
  Fingerprint result{};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    std::array<uint64_t, 4> parts;
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(parts.data()), sums[lane]);
    for (const uint64_t part : parts) result[lane] += part;
  }
  return result;
}
#endif

Fingerprint HashPadded(Bytes block, const Key& key, Hash hash) {
  if (block.size() % kStep == 0) return hash(block, key);
  std::array<uint8_t, kBlock> padded{};
  std::ranges::copy(block, padded.begin());
  return hash({padded.data(), RoundUp(block.size(), kStep)}, key);
}

Fingerprint HashTree(Bytes bytes, size_t level, Hash hash) {
  const Key& key = Keys().at(level);
  if (bytes.size() <= kBlock) return HashPadded(bytes, key, hash);
  std::vector<Fingerprint> parts;
  parts.reserve(DivideRoundingUp(bytes.size(), kBlock));
  for (size_t at = 0; at < bytes.size(); at += kBlock) {
    parts.push_back(HashPadded(bytes.subspan(at, std::min(kBlock, bytes.size() - at)), key, hash));
  }
  return HashTree(
      {reinterpret_cast<const uint8_t*>(parts.data()), parts.size() * sizeof(Fingerprint)},
      level + 1, hash);
}

}  // namespace

Fingerprint FingerprintPortable(Bytes bytes) { return HashTree(bytes, 0, HashPortable); }

Fingerprint FingerprintOf(Bytes bytes) {
#ifdef __x86_64__
  if (CpuHas(CpuFeature::kVectors)) return HashTree(bytes, 0, HashAvx2);
#endif
  return FingerprintPortable(bytes);
}

}  // namespace tensorkeep
