#pragma once

#include <array>
#include <memory>
#include <vector>

#include "vector/kernels.h"

// zstd frames (RFC 8878) without matches. Any zstd reads them, and this code is several times as
// fast as libzstd, which has to suit all data.
//
//   frame    | magic | content size | block | block | ...
//   block    | header | the bytes themselves
//            | header | one byte, for a run of it
//            | header | sizes | tree, or none for the last one | 3 sizes | 4 streams | 0
//
// A stream holds a quarter of its block's bytes. It is one little-endian number that is read from
// the top: a set bit, the code of the first byte, and so on down to the code of the last.
//
//   last byte of the stream             first byte
//   |0001aaab|bbbbcccd|......|yyyzzzzz|
namespace tensorkeep::huffman {

inline constexpr size_t kMaxBlockBytes = 128 * kKiB;
inline constexpr size_t kMaxContentBytes = 256 * kKiB;

// The room that a FrameWriter needs, also while it tries a coding that does not pay.
inline constexpr size_t kFrameRoom = kMaxContentBytes * 3 / 2;

// How often each byte occurs.
using Counts = std::array<unsigned, 256>;

// A Huffman tree, in the forms that writing a frame needs. Immutable.
struct Tree {
  // Null if zstd cannot describe the tree. A byte that was not counted gets a code too if it is
  // likely to turn up: if it lies beside the tail of the counts, or has a code in `earlier`.
  static std::shared_ptr<const Tree> Build(const Counts& counts, const Tree* earlier = nullptr);

  vector::CodeTable table;
  std::vector<uint8_t> description;
};

// Writes one frame. Add its content in order, in parts of at most kMaxBlockBytes. A copy of the
// writer is a point to go back to.
class FrameWriter {
 public:
  FrameWriter(size_t content_size, uint8_t* room,
              const vector::Kernels& kernels = vector::Fastest());

  void AddRaw(Bytes bytes);
  void AddRun(uint8_t value, size_t length);
  // Adds the bytes raw if that is smaller. False, with nothing added, if a byte has no code.
  bool AddCoded(const std::shared_ptr<const Tree>& tree, Bytes bytes, vector::ReadAhead& ahead);

  size_t size() const { return static_cast<size_t>(end_ - start_); }
  Bytes Finish();

 private:
  void EndBlock(unsigned type, size_t size_field, uint8_t* end);
  bool AddCodedBlock(const std::shared_ptr<const Tree>& tree, Bytes bytes,
                     vector::ReadAhead& ahead);

  const vector::Kernels* kernels_;
  uint8_t* start_;
  uint8_t* end_;
  uint8_t* last_block_ = nullptr;
  std::shared_ptr<const Tree> last_tree_;
};

// Fills `out` exactly. False for any frame that is not of this kind, or not sound: libzstd then
// decodes it, or says what is wrong. `in` may be hostile. Each thread keeps its last few tables,
// since small tensors are often alike and a table costs more than decoding one.
bool Decode(Bytes in, MutableBytes out, vector::ReadAhead& ahead,
            const vector::Kernels& kernels = vector::Fastest());

// What the encoder and the decoder must agree on.

inline constexpr unsigned kMaxBits = 11;
inline constexpr size_t kStreams = 4;
inline constexpr size_t kMinCodedBytes = 32;
inline constexpr size_t kBlockHeaderSize = 3;
inline constexpr size_t kSizesSize = 5;
inline constexpr size_t kJumpTableSize = 2 * (kStreams - 1);

enum BlockType : unsigned { kRawBlock, kRunBlock, kCodedBlock };
// The low bits of a coded block's sizes: four streams and sizes of 18 bits, with or without a tree.
inline constexpr uint64_t kWithTree = 2 | (3 << 2);
inline constexpr uint64_t kWithLastTree = 3 | (3 << 2);

using FrameHeader = std::array<uint8_t, 9>;
inline FrameHeader HeaderFor(size_t content_size) {
  constexpr uint8_t kOneSegmentWithLongSize = 0xa0;
  FrameHeader header = {0x28, 0xb5, 0x2f, 0xfd, kOneSegmentWithLongSize};
  Store(&header[5], static_cast<uint32_t>(content_size));
  return header;
}

// A number for each byte. A length of 0 means no code.
using PerByte = std::array<uint8_t, 256>;

// The values of codes with these lengths. The longest codes come first, and those of one length in
// the order of their bytes.
PerByte CanonicalValues(const PerByte& lengths);

// The part of a block's bytes that a stream holds.
template <typename Span>
Span SegmentOf(Span content, size_t stream) {
  const size_t size = DivideRoundingUp(content.size(), kStreams);
  return stream + 1 < kStreams ? content.subspan(stream * size, size)
                               : content.subspan(stream * size);
}

}  // namespace tensorkeep::huffman
