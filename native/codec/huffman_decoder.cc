#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "codec/huffman.h"

extern "C" {
#include <common/huf.h>
}

namespace tensorkeep::huffman {
namespace {

constexpr size_t kLookups = 5;       // For each word that is loaded.
constexpr size_t kWordBits = 57;     // That a load from any byte is sure to have.
constexpr size_t kMaxPerLookup = 5;  // Since no code is shorter than two bits.
static_assert(kLookups * kMaxBits <= kWordBits);

// What the next bits of a stream stand for. An entry has the number of bits that it uses in its
// lowest byte, the number of bytes that they give in the next, and then those bytes.
struct Table {
  // For each number of bits n, 2^n entries from the index 2^n on, with all the whole codes in them.
  std::array<uint64_t, size_t{2} << kMaxBits> entries;
  Codes codes;
  std::vector<uint8_t> description;  // Empty until there has been a tree.

  // Reads a tree's description, and returns its size.
  std::optional<size_t> Read(Bytes in) {
    if (!description.empty() && AsText(in).starts_with(AsText(description)))
      return description.size();
    std::array<uint8_t, 256> weights;
    std::array<uint32_t, HUF_TABLELOG_MAX + 1> ranks;
    uint32_t symbols = 0;
    uint32_t depth = 0;
    const size_t size = HUF_readStats(weights.data(), weights.size(), ranks.data(), &symbols,
                                      &depth, in.data(), in.size());
    if (HUF_isError(size) != 0 || depth > kMaxBits || ranks[depth] > 0) return std::nullopt;
    description.assign(in.data(), in.data() + size);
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
    std::array<uint8_t, 256> symbols;
    size_t symbol_count = 0;
    for (size_t byte = 0; byte < 256; ++byte) {
      if (codes[byte].length > 0) symbols[symbol_count++] = static_cast<uint8_t>(byte);
    }
    for (size_t bits = 1; bits <= kMaxBits; ++bits) {
      for (const uint64_t byte : std::span(symbols).first(symbol_count)) {
        const auto [code, length] = codes[byte];
        if (length > bits) continue;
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
                    (room - std::min<size_t>(room, 8)) / (kLookups * kMaxPerLookup));
  }

  // The next bits, at the top.
  TENSORKEEP_INLINE uint64_t Word() const {
    const size_t lowest = bits - kWordBits;
    return Load<uint64_t>(in + lowest / 8) << (7 - lowest % 8);
  }

  // Goes to the end, and checks both ranges at each lookup.
  TENSORKEEP_INLINE bool Finish(const Table& table) {
    uint64_t first = 0;  // The stream's first bytes.
    for (size_t i = 0; i < 8 && 8 * i < bits; ++i) first |= uint64_t{in[i]} << (8 * i);
    while (out < end && bits > 0) {
      const uint64_t entry =
          table.full()[(bits >= kWordBits ? Word() : first << (64 - bits)) >> (64 - kMaxBits)];
      const bool takes_all = end - out >= 8;
      const size_t length = takes_all ? entry & 0xff : table.codes[(entry >> 16) & 0xff].length;
      if (length > bits) return false;
      bits -= length;
      if (takes_all) {
        Store(out, entry >> 16);
        out += (entry >> 8) & 0xff;
      } else {
        *out++ = static_cast<uint8_t>(entry >> 16);
      }
    }
    return out == end && bits == 0;
  }
};

// Several streams take turns, since each lookup has to wait for the one before it.
TENSORKEEP_INLINE inline void DecodeWhileSafe(std::span<Stream, kStreams> streams,
                                              const uint64_t* entries) {
  for (;;) {
    size_t steps = SIZE_MAX;
    std::array<uint8_t*, kStreams> out;
    for (size_t i = 0; i < kStreams; ++i) {
      steps = std::min(steps, streams[i].SafeSteps());
      out[i] = streams[i].out;
    }
    if (steps == 0) return;
    for (; steps > 0; --steps) {
      std::array<uint64_t, kStreams> words;
#pragma GCC unroll 4
      for (size_t i = 0; i < kStreams; ++i)
        words[i] = streams[i].Word() | 1;  // It counts the shifts.
#pragma GCC unroll 20
      for (size_t lookup = 0; lookup < kLookups * kStreams; ++lookup) {
        const size_t i = lookup % kStreams;
        const uint64_t entry = entries[words[i] >> (64 - kMaxBits)];
        words[i] <<= entry & 63;
        Store(out[i], entry >> 16);
        out[i] += (entry >> 8) & 0xff;
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < kStreams; ++i)
        streams[i].bits -= static_cast<size_t>(std::countr_zero(words[i]));
    }
    for (size_t i = 0; i < kStreams; ++i) streams[i].out = out[i];
  }
}

}  // namespace

bool Decode(Bytes in, MutableBytes out) {
  if (out.size() < kMinBytes || out.size() > kMaxBytes || in.size() <= sizeof(Header) + 1 ||
      in.size() > out.size() ||
      !std::ranges::equal(in.first(sizeof(Header)), HeaderFor(out.size(), in.size())) ||
      in.back() != 0) {
    return false;
  }
  in = in.subspan(sizeof(Header), in.size() - sizeof(Header) - 1);
  thread_local const auto kept = std::make_unique<Table>();
  Table& table = *kept;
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
      if (!stream.Finish(table)) return false;
    }
    return true;
  });
}

}  // namespace tensorkeep::huffman
