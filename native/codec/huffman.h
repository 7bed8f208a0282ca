#pragma once

#include <array>
#include <optional>

#include "base/bytes.h"
#include "system/cpu.h"

// zstd frames (RFC 8878) of one block that has only Huffman-coded literals, in four streams. Any
// zstd reads them. A float's exponents have few values and short codes, so coding several at a
// step is about twice as fast as libzstd, which has to suit all data. Each thread keeps its
// last tables, since small tensors are often alike and tables cost more than coding one.
namespace tensorkeep::huffman {

inline constexpr size_t kMinBytes = 512;
inline constexpr size_t kMaxBytes = 128 * kKiB;

// Returns the frame's size, or nothing for data that is better left to libzstd.
std::optional<size_t> Encode(Bytes in, MutableBytes out);

// Fills `out` exactly. False for any frame that is not of this kind, or not sound: libzstd then
// decodes it, or says what is wrong. `in` may be hostile.
bool Decode(Bytes in, MutableBytes out);

// What the encoder and the decoder must agree on.

inline constexpr unsigned kMaxBits = 11;
inline constexpr size_t kStreams = 4;
inline constexpr size_t kJumpTableSize = 2 * (kStreams - 1);

// The headers of the frame, the block and its literals. One byte ends the frame: no sequences.
using Header = std::array<uint8_t, 17>;
Header HeaderFor(size_t content_size, size_t frame_size);

struct Code {
  uint16_t bits = 0;
  uint16_t length = 0;  // 0 for a byte that has none.
};
using Codes = std::array<Code, 256>;

// Gives the bits to codes that have their lengths.
void AssignBits(Codes& codes);

// The part of the content that a stream holds.
template <typename Span>
Span SegmentOf(Span content, size_t stream) {
  const size_t size = DivideRoundingUp(content.size(), kStreams);
  return stream + 1 < kStreams ? content.subspan(stream * size, size)
                               : content.subspan(stream * size);
}

// Calls a lambda that is marked TENSORKEEP_INLINE, compiled with BMI2's shifts where there are any.
#define TENSORKEEP_INLINE __attribute__((always_inline))
#ifdef __x86_64__
__attribute__((target("bmi2"))) auto CallWithBmi2(const auto& loop) { return loop(); }
auto WithFastShifts(const auto& loop) {
  return CpuHas(CpuFeature::kFastShifts) ? CallWithBmi2(loop) : loop();
}
#else
auto WithFastShifts(const auto& loop) { return loop(); }
#endif

}  // namespace tensorkeep::huffman
