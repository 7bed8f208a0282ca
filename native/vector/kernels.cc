#include "vector/kernels.h"

#include <algorithm>
#include <bit>

#if defined(__x86_64__)
// GCC 12 warns of the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "system/cpu.h"
#include "vector/crc_polynomial.h"
#include "vector/plain.h"
#include "vector/targets.h"

namespace tensorkeep::vector {
namespace {

#if defined(__x86_64__)

// See kIndexes in avx512.h.
constexpr std::array<uint8_t, 64> IndexesOfLanes(size_t size, int first, int step) {
  std::array<uint8_t, 64> indexes{};
  const auto lanes = static_cast<int>(64 / size);
  for (int i = 0; i < lanes; ++i)
    indexes[i * size] =
        static_cast<uint8_t>(first + (step == 0 ? i / 2 + i % 2 * lanes : step * i));
  return indexes;
}

TENSORKEEP_BEGIN_TARGET(TENSORKEEP_AVX512)
namespace avx512 {
#include "vector/avx512.h"
#include "vector/generic_kernels.h"
// The decoder uses both of the above.
#include "vector/avx512_decoder.h"
}  // namespace avx512
TENSORKEEP_END_TARGET

TENSORKEEP_BEGIN_TARGET(TENSORKEEP_AVX2)
namespace avx2 {
#include "vector/avx2.h"
#include "vector/generic_kernels.h"
}  // namespace avx2
TENSORKEEP_END_TARGET

#elif defined(__aarch64__)

namespace neon {
#include "vector/neon.h"
// The kernels use the operations above.
#include "vector/generic_kernels.h"
}  // namespace neon

#endif

std::vector<Kernels> FindUsable() {
  std::vector<Kernels> usable;
  [[maybe_unused]] const auto add = [&](std::string_view name, const Kernels& common) -> Kernels& {
    usable.emplace_back(common).name = name;
    return usable.back();
  };
#if defined(__x86_64__)
  if (CpuHas(CpuFeature::kWideVectors)) {
    Kernels& kernels = add("AVX-512", avx512::kCommon);
    kernels.decode_streams = avx512::DecodeStreams;
    kernels.fold_crc32c = avx512::FoldCrc32c;
  }
  if (CpuHas(CpuFeature::kVectors)) {
    Kernels& kernels = add("AVX2", avx2::kCommon);
    if (CpuHas(CpuFeature::kCarrylessMultiply)) kernels.fold_crc32c = avx2::FoldCrc32c;
  }
#elif defined(__aarch64__)
  if (CpuHas(CpuFeature::kVectors)) add("NEON", neon::kCommon);
#endif
  usable.push_back(plain::All());
  return usable;
}

}  // namespace

std::span<const Kernels> Usable() {
  static const auto* const usable = new std::vector(FindUsable());  // Threads outlive main().
  return *usable;
}

}  // namespace tensorkeep::vector
