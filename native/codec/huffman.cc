#include "codec/huffman.h"

#include <utility>

namespace tensorkeep::huffman {

Header HeaderFor(size_t content_size, size_t frame_size) {
  constexpr uint32_t kMagic = 0xfd2fb528;
  constexpr uint8_t kOneSegmentWithLongSize = 0xa0;
  constexpr uint64_t kLastAndCompressed = 1 | (2 << 1);
  constexpr uint64_t kCompressedWithLongSizes = 2 | (3 << 2);
  Header header{};
  Store(&header[0], kMagic);
  header[4] = kOneSegmentWithLongSize;
  Store(&header[5], static_cast<uint32_t>(content_size));
  const uint64_t block = kLastAndCompressed | ((frame_size - 12) << 3);
  const uint64_t literals =
      kCompressedWithLongSizes | (content_size << 4) | ((frame_size - header.size() - 1) << 22);
  Store(&header[9], block | (literals << 24));
  return header;
}

// The longest codes come first, and those of one length in the order of their bytes.
void AssignBits(Codes& codes) {
  std::array<unsigned, kMaxBits + 1> next{};
  for (const Code& code : codes) ++next[code.length];
  for (unsigned first = 0, length = kMaxBits; length > 0; --length) {
    const unsigned count = std::exchange(next[length], first);
    first = (first + count) / 2;
  }
  for (Code& code : codes) code.bits = static_cast<uint16_t>(next[code.length]++);
}

}  // namespace tensorkeep::huffman
