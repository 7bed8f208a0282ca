#include <algorithm>
#include <cmath>
#include <vector>

#include "codec/huffman.h"

// libzstd builds and spells out the tree. This header is its own, so its version is pinned.
extern "C" {
#include <common/huf.h>
}

namespace tensorkeep::huffman {
namespace {

constexpr size_t kMaxSymbols = 64;
constexpr size_t kMaxTreeSize = 129;

using Counts = std::array<unsigned, 256>;

// Of all bytes, or of 128 cache lines if there are more.
Counts Sample(Bytes in) {
  constexpr size_t kRun = 64;
  const size_t stride = std::max(in.size() / 128, kRun);
  std::array<std::array<uint16_t, 256>, 4> parts{};  // So that equal neighbours do not wait.
  for (size_t at = 0; at + kRun <= in.size(); at += stride) {
    for (size_t word = 0; word < kRun; word += 8) {
      const auto bytes = Load<uint64_t>(&in[at + word]);
      for (size_t i = 0; i < 8; ++i) ++parts[i % 4][(bytes >> (8 * i)) & 0xff];
    }
  }
  Counts counts;
  for (size_t byte = 0; byte < 256; ++byte)
    counts[byte] = parts[0][byte] + parts[1][byte] + parts[2][byte] + parts[3][byte];
  return counts;
}

// A Huffman tree, in the forms that writing a frame needs.
class Tree {
 public:
  static constexpr uint64_t kPresent = 256;

  // Whether it has a code for all that was counted, and a new tree would save little.
  bool Suits(const Counts& counts) const {
    float total = 0;
    float bits = 0;
    float weighted_logs = 0;
    for (size_t byte = 0; byte < 256; ++byte) {
      if (counts[byte] == 0) continue;
      if (codes_[byte].length == 0) return false;
      const auto count = static_cast<float>(counts[byte]);
      total += count;
      bits += count * static_cast<float>(codes_[byte].length);
      weighted_logs += count * std::log2(count);
    }
    const float entropy = total * std::log2(total) - weighted_logs;
    return bits <= entropy + total * kRedundancy + 48;
  }

  // False, with the tree as it was, for counts that are better left to libzstd.
  bool Rebuild(const Counts& sample) {
    const Counts counts = WithNeighbours(sample);
    std::vector<uint8_t> symbols;
    for (unsigned byte = 0; byte < 256; ++byte) {
      if (counts[byte] > 0) symbols.push_back(static_cast<uint8_t>(byte));
    }
    if (symbols.size() < 2 || symbols.size() > kMaxSymbols) return false;
    std::array<HUF_CElt, HUF_CTABLE_SIZE_ST(255)> tree;
    std::array<uint64_t, HUF_WORKSPACE_SIZE_U64> workspace;
    const size_t depth = HUF_buildCTable_wksp(tree.data(), counts.data(), symbols.back(), kMaxBits,
                                              workspace.data(), sizeof workspace);
    if (HUF_isError(depth) != 0) return false;
    std::vector<uint8_t> description(kMaxTreeSize);
    const size_t size =
        HUF_writeCTable_wksp(description.data(), description.size(), tree.data(), symbols.back(),
                             static_cast<unsigned>(depth), workspace.data(), sizeof workspace);
    if (HUF_isError(size) != 0) return false;
    description.resize(size);

    Codes codes;
    for (const uint8_t byte : symbols)
      codes[byte].length = static_cast<uint16_t>(HUF_getNbBitsFromCTable(tree.data(), byte));
    AssignBits(codes);
    SetPairs([](size_t, size_t) { return 0; });
    symbols_ = std::move(symbols);
    description_ = std::move(description);
    codes_ = codes;
    SetPairs([&](size_t first, size_t second) {
      // A stream is read from its end, so what comes first lies higher.
      const unsigned length = codes[first].length + codes[second].length;
      const uint64_t bits =
          (uint64_t{codes[first].bits} << codes[second].length) | codes[second].bits;
      return (bits << (64 - length)) | kPresent | length;
    });
    return true;
  }

  Bytes description() const { return description_; }
  const Codes& codes() const { return codes_; }

  // The codes of all pairs of bytes, by the 16 bits that the pair is in memory. An entry has its
  // bits at the top, their number at the bottom, and kPresent; or it is zero.
  const uint64_t* pairs() const { return pairs_.data(); }

 private:
  // What Huffman coding typically loses to the entropy, in bits for each byte.
  static constexpr float kRedundancy = 0.06F;

  // The rare exponents lie beside those that a sample meets.
  static Counts WithNeighbours(const Counts& sample) {
    constexpr size_t kBelow = 10;
    Counts counts{};
    for (size_t byte = 0; byte < 256; ++byte) {
      if (sample[byte] == 0) continue;
      for (size_t near = byte - std::min(byte, kBelow); near <= std::min<size_t>(byte + 1, 255);
           ++near)
        counts[near] |= 1;
      counts[byte] = 16 * sample[byte];
    }
    return counts;
  }

  void SetPairs(const auto& entry_of) {
    for (const size_t second : symbols_) {
      for (const size_t first : symbols_) pairs_[first | (second << 8)] = entry_of(first, second);
    }
  }

  std::vector<uint8_t> symbols_;
  std::vector<uint8_t> description_;
  Codes codes_;
  std::vector<uint64_t> pairs_ = std::vector<uint64_t>(size_t{1} << 16);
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

  constexpr size_t kGroups = 4;  // Of eight bytes. All are looked up before any is stored.
  const uint8_t* at = in.data() + RoundDown(in.size(), 8 * kGroups);
  if (!put_each(at, in.data() + in.size())) return nullptr;
  for (; at > in.data(); at -= 8 * kGroups) {
    std::array<uint64_t, kGroups> bits;
    std::array<uint64_t, kGroups> lengths;
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroups; ++i) {
      const uint8_t* const group = at - 8 * (i + 1);
      const uint64_t a = pairs[Load<uint16_t>(group + 6)];
      const uint64_t b = pairs[Load<uint16_t>(group + 4)];
      const uint64_t c = pairs[Load<uint16_t>(group + 2)];
      const uint64_t d = pairs[Load<uint16_t>(group)];
      bits[i] = (((((a >> (b & 63)) | b) >> (c & 63)) | c) >> (d & 63)) | d;
      lengths[i] =
          static_cast<uint16_t>(a + b + c + d - 4 * Tree::kPresent);  // Huge if one is absent.
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroups; ++i) {
      if (lengths[i] <= 64 - 9 - 7) [[likely]] {
        put(bits[i], lengths[i]);
      } else if (!put_each(at - 8 * (i + 1), at - 8 * i)) {
        return nullptr;
      }
    }
  }
  put(uint64_t{1} << 63, 1);  // Marks the end.
  return out + (count > 0 ? 1 : 0);
}

// `out` has room for the worst case.
std::optional<size_t> EncodeWith(const Tree& tree, Bytes in, uint8_t* out) {
  uint8_t* const jump_table = std::ranges::copy(tree.description(), out + sizeof(Header)).out;
  uint8_t* start = jump_table + kJumpTableSize;
  for (size_t stream = 0; stream < kStreams; ++stream) {
    uint8_t* const end = WithFastShifts([&]() TENSORKEEP_INLINE {
      return WriteStream(SegmentOf(in, stream), tree.codes(), tree.pairs(), start);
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
  if (in.size() < kMinBytes || in.size() > kMaxBytes) return std::nullopt;
  thread_local std::vector<uint8_t> frame(sizeof(Header) + kMaxTreeSize + kJumpTableSize +
                                          kStreams * StreamBound(kMaxBytes / kStreams));
  thread_local Tree tree;
  const Counts sample = Sample(in);
  if (!tree.Suits(sample) && !tree.Rebuild(sample)) return std::nullopt;
  const std::optional<size_t> size = EncodeWith(tree, in, frame.data());
  // A sample can mislead.
  if (!size || *size > std::min(out.size(), in.size() * 3 / 4)) return std::nullopt;
  std::copy_n(frame.data(), *size, out.data());
  return size;
}

}  // namespace tensorkeep::huffman
