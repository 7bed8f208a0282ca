#pragma once

// Instructions that only some processors have. One binary serves all, and asks at run time.
namespace tensorkeep {

enum class CpuFeature {
  kCrc32c,                   // SSE 4.2, or ARM's CRC32.
  kVectors,                  // AVX2, or NEON.
  kFloat16,                  // F16C, or ARM's conversions.
  kFastShifts,               // BMI2.
  kCarrylessMultiply,        // VPCLMULQDQ with AVX2.
  kNarrowCarrylessMultiply,  // PCLMULQDQ.
};

bool CpuHas(CpuFeature feature);

}  // namespace tensorkeep
