#include "codec/plane_sample.h"

#include <algorithm>
#include <array>
#include <bit>

namespace tensorkeep {

PlaneSample SamplePlane(Bytes block, size_t width, size_t plane) {
  constexpr size_t kRunLength = 16;
  const size_t count = block.size() / width;
  if (count < kRunLength) return {};
  const size_t runs = std::min(count / kRunLength, std::clamp<size_t>(count / 256, 16, 64));
  const size_t stride = count / runs;

  // An uneven start keeps the runs from falling on the same columns of every row.
  const auto start_of = [&](size_t run) {
    return block.data() + (run * stride + (run * 7919) % (stride - kRunLength + 1)) * width + plane;
  };
  // The block may be far from the cache, and these loads can all wait at once.
  for (size_t run = 0; plane == 0 && run < runs; ++run) {
    __builtin_prefetch(start_of(run));
    __builtin_prefetch(start_of(run) + (kRunLength - 1) * width);
  }

  std::array<uint16_t, 256> seen{};
  size_t equal_pairs = 0;
  PlaneSample sample;
  for (size_t run = 0; run < runs; ++run) {
    const uint8_t* bytes = start_of(run);
    // Loading all first lets the counting overlap where loads may not pass stores, as in many
    // clouds.
    std::array<uint64_t, 2> words{};
    for (size_t i = 0; i < kRunLength; ++i)
      words[i / 8] |= uint64_t{bytes[i * width]} << (i % 8 * 8);
    for (size_t i = 0; i < kRunLength; ++i)
      equal_pairs += seen[(words[i / 8] >> (i % 8 * 8)) & 0xff]++;
    sample.has_runs |= words[0] == words[1] && words[0] == std::rotl(words[0], 8);
  }

  // Two uniform bytes are equal once in 256 times. A fifth more than that is worth about 1.6% of
  // the plane, which is also the least gain for which zstd keeps a Huffman block.
  const size_t sampled = runs * kRunLength;
  const size_t pairs = sampled * (sampled - 1) / 2;
  sample.skewed = equal_pairs * 256 * 5 > pairs * 6;
  return sample;
}

}  // namespace tensorkeep
