#include <algorithm>
#include <bit>

#include "codec/huffman.h"

extern "C" {
#include <common/huf.h>
}

namespace tensorkeep::huffman {
namespace {

constexpr size_t kLookups = 5;        // For each word that is loaded.
constexpr size_t kWordBits = 57;      // That a load from any byte is sure to have.
constexpr size_t kMostPerLookup = 5;  // Since no code is shorter than two bits.
static_assert(kLookups * kMaxBits <= kWordBits);

// What the next bits of a stream stand for. An entry has the number of bits that it uses in its
// lowest byte, the number of bytes that they give in the next, and then those bytes.
struct Table {
  // For each number of bits n, 2^n entries from the index 2^n on, with all the whole codes in them.
  std::array<uint64_t, size_t{2} << kMaxBits> entries;
  Codes codes;

  // Reads a tree's description, and returns its size.
  std::optional<size_t> Read(Bytes in) {
    std::array<uint8_t, 256> weights;
    std::array<uint32_t, HUF_TABLELOG_MAX + 1> ranks;
    uint32_t symbols = 0;
    uint32_t depth = 0;
    const size_t size = HUF_readStats(weights.data(), weights.size(), ranks.data(), &symbols,
                                      &depth, in.data(), in.size());
    if (HUF_isError(size) != 0 || depth > kMaxBits || ranks[depth] > 0) return std::nullopt;
    codes = {};
    for (size_t byte = 0; byte < symbols; ++byte) {
      if (weights[byte] > 0) codes[byte].length = static_cast<uint16_t>(depth + 1 - weights[byte]);
    }
    AssignBits(codes);
    Fill();
    return size;
  }

  void Fill() {
    std::fill_n(entries.begin(), size_t{1} << kMaxBits,
                0);  // The tree is complete, so the rest is all set.
    for (size_t bits = 1; bits <= kMaxBits; ++bits) {
      for (uint64_t byte = 0; byte < 256; ++byte) {
        const auto [code, length] = codes[byte];
        if (length == 0 || length > bits) continue;
        const size_t count = size_t{1} << (bits - length);
        const uint64_t* const rest = &entries[count];
        uint64_t* const to = &entries[(size_t{1} << bits) + code * count];
        const uint64_t own = (byte << 16) | (1 << 8) | length;
        for (size_t i = 0; i < count; ++i)
          to[i] = ((rest[i] >> 16) << 24) + (rest[i] & 0xffff) + own;
      }
    }
  }

  const uint64_t* full() const { return &entries[size_t{1} << kMaxBits]; }
};

struct Stream {
  const uint8_t* in;
  size_t bits;  // Those that are left. They are read from the last to the first.
  uint8_t* out;
  uint8_t* end;

  // For how many words it is sure to stay within both ranges.
  size_t SafeSteps() const {
    const auto room = static_cast<size_t>(end - out);
    return std::min(bits / kWordBits,
                    (room - std::min<size_t>(room, 8)) / (kLookups * kMostPerLookup));
  }

  // The next bits, at the top.
  TENSORKEEP_INLINE uint64_t Word() const {
    const size_t lowest = bits - kWordBits;
    return Load<uint64_t>(in + lowest / 8) << (7 - lowest % 8);
  }

  // One code at a time, to the end.
  bool Finish(const Table& table) {
    for (; out < end; ++out) {
      uint64_t word = 0;
      if (bits >= kWordBits) {
        word = Word();
      } else if (bits > 0) {
        std::copy_n(in, DivideRoundingUp(bits, 8), reinterpret_cast<uint8_t*>(&word));
        word <<= 64 - bits;
      }
      *out = static_cast<uint8_t>(table.full()[word >> (64 - kMaxBits)] >> 16);
      if (table.codes[*out].length > bits) return false;
      bits -= table.codes[*out].length;
    }
    return bits == 0;
  }
};

// Several streams take turns, since each lookup has to wait for the one before it.
template <size_t kCount>
TENSORKEEP_INLINE inline void DecodeWhileSafe(std::span<Stream, kCount> streams,
                                              const uint64_t* entries) {
  for (;;) {
    size_t steps = SIZE_MAX;
    std::array<uint8_t*, kCount> out;
    for (size_t i = 0; i < kCount; ++i) {
      steps = std::min(steps, streams[i].SafeSteps());
      out[i] = streams[i].out;
    }
    if (steps == 0) return;
    for (; steps > 0; --steps) {
      std::array<uint64_t, kCount> words;
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i)
        words[i] = streams[i].Word() | 1;  // It counts the shifts.
#pragma GCC unroll 20
      for (size_t lookup = 0; lookup < kLookups * kCount; ++lookup) {
        const size_t i = lookup % kCount;
        const uint64_t entry = entries[words[i] >> (64 - kMaxBits)];
        words[i] <<= entry & 63;
        Store(out[i], entry >> 16);
        out[i] += (entry >> 8) & 0xff;
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i)
        streams[i].bits -= static_cast<size_t>(std::countr_zero(words[i]));
    }
    for (size_t i = 0; i < kCount; ++i) streams[i].out = out[i];
  }
}

}  // namespace

bool Decode(Bytes in, MutableBytes out) {
  if (out.size() < kLeastBytes || out.size() > kMostBytes || in.size() <= sizeof(Header) + 1 ||
      in.size() > out.size() ||
      !std::ranges::equal(in.first(sizeof(Header)), HeaderFor(out.size(), in.size())) ||
      in.back() != 0) {
    return false;
  }
  in = in.subspan(sizeof(Header), in.size() - sizeof(Header) - 1);
  Table table;
  const std::optional<size_t> tree_size = table.Read(in);
  if (!tree_size || in.size() < *tree_size + kJumpTableSize) return false;
  const uint8_t* const jump_table = &in[*tree_size];
  in = in.subspan(*tree_size + kJumpTableSize);

  std::array<Stream, kStreams> streams;
  for (size_t i = 0; i < kStreams; ++i) {
    const size_t size = i + 1 < kStreams ? Load<uint16_t>(jump_table + 2 * i) : in.size();
    if (size == 0 || size > in.size() || in[size - 1] == 0) return false;
    const MutableBytes segment = SegmentOf(out, i);
    const size_t bits = 8 * size - 1 - static_cast<size_t>(std::countl_zero(in[size - 1]));
    streams[i] = {in.data(), bits, segment.data(), segment.data() + segment.size()};
    in = in.subspan(size);
  }
  return WithFastShifts([&]() TENSORKEEP_INLINE {
    DecodeWhileSafe(std::span(streams), table.full());
    for (Stream& stream : streams) {
      DecodeWhileSafe(std::span<Stream, 1>(&stream, 1), table.full());
      if (!stream.Finish(table)) return false;
    }
    return true;
  });
}

}  // namespace tensorkeep::huffman
