#include <algorithm>
#include <vector>

#include "codec/huffman.h"

// libzstd builds and spells out the tree. This header is its own, so its version is pinned.
extern "C" {
#include <common/huf.h>
}

namespace tensorkeep::huffman {
namespace {

constexpr size_t kMostSymbols = 64;
constexpr size_t kMostTreeSize = 129;

using Counts = std::array<unsigned, 256>;

// Counts a cache line in every 1 KiB or less. The bytes beside those that it meets get a count too,
// since the rare exponents lie there.
Counts Sample(Bytes in) {
  constexpr size_t kRun = 64;
  const size_t stride = std::max(in.size() / 128, kRun);
  std::array<std::array<uint16_t, 256>, 4> parts{};  // So that equal neighbours do not wait.
  for (size_t at = 0; at + kRun <= in.size(); at += stride) {
    for (size_t i = 0; i < kRun; ++i) ++parts[i % 4][in[at + i]];
  }
  constexpr size_t kBelow = 10;
  Counts counts{};
  for (size_t byte = 0; byte < 256; ++byte) {
    const unsigned count = parts[0][byte] + parts[1][byte] + parts[2][byte] + parts[3][byte];
    if (count == 0) continue;
    for (size_t near = byte - std::min(byte, kBelow); near <= std::min<size_t>(byte + 1, 255);
         ++near)
      counts[near] |= 1;
    counts[byte] = 16 * count;
  }
  return counts;
}

// The codes of all pairs of bytes, by the 16 bits that the pair is in memory. An entry has its bits
// at the top, their number at the bottom, and kPresent. Entries are zero while no table exists.
class PairTable {
 public:
  static constexpr uint64_t kPresent = 256;

  PairTable(const Codes& codes, const std::vector<uint8_t>& symbols) : symbols_(symbols) {
    thread_local std::vector<uint64_t> entries(size_t{1} << 16);
    entries_ = entries.data();
    for (const size_t second : symbols) {
      for (const size_t first : symbols) {
        // A stream is read from its end, so what comes first lies higher.
        const unsigned length = codes[first].length + codes[second].length;
        const uint64_t bits =
            (uint64_t{codes[first].bits} << codes[second].length) | codes[second].bits;
        entries_[first | (second << 8)] = (bits << (64 - length)) | kPresent | length;
      }
    }
  }
  PairTable(const PairTable&) = delete;
  PairTable& operator=(const PairTable&) = delete;

  ~PairTable() {
    for (const size_t second : symbols_) {
      for (const size_t first : symbols_) entries_[first | (second << 8)] = 0;
    }
  }

  const uint64_t* entries() const { return entries_; }

 private:
  const std::vector<uint8_t>& symbols_;
  uint64_t* entries_;
};

// The most that a stream of `size` bytes takes, with the word that is stored past its end.
size_t StreamBound(size_t size) { return size * kMaxBits / 8 + 16; }

// Returns the end of the stream, or null if a byte has no code.
TENSORKEEP_INLINE inline uint8_t* WriteStream(Bytes in, const Codes& codes, const uint64_t* pairs,
                                              uint8_t* out) {
  uint64_t held = 0;  // From the top. Entries litter its lowest 9 bits.
  uint64_t count = 0;
  const auto put = [&](uint64_t top_bits, uint64_t length) TENSORKEEP_INLINE {
    held = (held >> length) | top_bits;
    count += length;
    Store(out, held >> (64 - count));
    out += count / 8;
    count %= 8;
  };
  const auto put_each = [&](const uint8_t* first, const uint8_t* end) TENSORKEEP_INLINE {
    while (end > first) {
      const Code code = codes[*--end];
      if (code.length == 0) return false;
      put(uint64_t{code.bits} << (64 - code.length), code.length);
    }
    return true;
  };

  const uint8_t* at = in.data() + RoundDown(in.size(), 8);
  if (!put_each(at, in.data() + in.size())) return nullptr;
  while (at > in.data()) {
    at -= 8;
    const uint64_t a = pairs[Load<uint16_t>(at + 6)];
    const uint64_t b = pairs[Load<uint16_t>(at + 4)];
    const uint64_t c = pairs[Load<uint16_t>(at + 2)];
    const uint64_t d = pairs[Load<uint16_t>(at)];
    // It wraps around if an entry is absent.
    const uint64_t length = static_cast<uint16_t>(a + b + c + d - 4 * PairTable::kPresent);
    if (length <= 64 - 9 - 7) [[likely]] {
      put((((((a >> (b & 63)) | b) >> (c & 63)) | c) >> (d & 63)) | d, length);
    } else if (!put_each(at, at + 8)) {
      return nullptr;
    }
  }
  put(uint64_t{1} << 63, 1);  // Marks the end.
  return out + (count > 0 ? 1 : 0);
}

// `out` has room for the worst case.
std::optional<size_t> EncodeWith(const Counts& counts, Bytes in, uint8_t* out) {
  std::vector<uint8_t> symbols;
  for (unsigned byte = 0; byte < 256; ++byte) {
    if (counts[byte] > 0) symbols.push_back(static_cast<uint8_t>(byte));
  }
  if (symbols.size() < 2 || symbols.size() > kMostSymbols) return std::nullopt;
  std::array<HUF_CElt, HUF_CTABLE_SIZE_ST(255)> tree;
  std::array<uint64_t, HUF_WORKSPACE_SIZE_U64> workspace;
  const size_t depth = HUF_buildCTable_wksp(tree.data(), counts.data(), symbols.back(), kMaxBits,
                                            workspace.data(), sizeof workspace);
  if (HUF_isError(depth) != 0) return std::nullopt;
  const size_t tree_size =
      HUF_writeCTable_wksp(out + sizeof(Header), kMostTreeSize, tree.data(), symbols.back(),
                           static_cast<unsigned>(depth), workspace.data(), sizeof workspace);
  if (HUF_isError(tree_size) != 0) return std::nullopt;

  Codes codes;
  size_t total = 0;
  size_t total_bits = 0;
  for (const uint8_t byte : symbols) {
    codes[byte].length = static_cast<uint16_t>(HUF_getNbBitsFromCTable(tree.data(), byte));
    total += counts[byte];
    total_bits += size_t{counts[byte]} * codes[byte].length;
  }
  if (2 * total_bits > 9 * total) return std::nullopt;  // Eight codes would seldom fit in a word.
  AssignBits(codes);
  const PairTable table(codes, symbols);

  uint8_t* const jump_table = out + sizeof(Header) + tree_size;
  uint8_t* start = jump_table + kJumpTableSize;
  for (size_t stream = 0; stream < kStreams; ++stream) {
    uint8_t* const end = WithFastShifts([&]() TENSORKEEP_INLINE {
      return WriteStream(SegmentOf(in, stream), codes, table.entries(), start);
    });
    if (end == nullptr) return std::nullopt;
    if (stream + 1 < kStreams) Store(jump_table + 2 * stream, static_cast<uint16_t>(end - start));
    start = end;
  }
  *start++ = 0;
  const auto size = static_cast<size_t>(start - out);
  std::ranges::copy(HeaderFor(in.size(), size), out);
  return size;
}

}  // namespace

std::optional<size_t> Encode(Bytes in, MutableBytes out) {
  if (in.size() < kLeastBytes || in.size() > kMostBytes) return std::nullopt;
  thread_local std::vector<uint8_t> frame(sizeof(Header) + kMostTreeSize + kJumpTableSize +
                                          kStreams * StreamBound(kMostBytes / kStreams));
  const std::optional<size_t> size = EncodeWith(Sample(in), in, frame.data());
  // A sample can mislead, and a block must be smaller than its content.
  if (!size || *size > std::min(out.size(), in.size() * 5 / 8)) return std::nullopt;
  std::copy_n(frame.data(), *size, out.data());
  return size;
}

}  // namespace tensorkeep::huffman
