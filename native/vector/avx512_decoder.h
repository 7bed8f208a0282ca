// Kernels::decode_streams for AVX-512. Each stream has a lane of 16 bits, so two vectors hold all.
//
// A round loads 8 bytes from each stream, and decodes 4 symbols from them; short codes make a load
// last for two rounds. A code's length follows from the next 16 bits by one lookup and three
// comparisons, and its symbol from its rank. After 16 rounds, a transposition gives each stream its
// 64 symbols. Each step waits for the one before it, so the two vectors take turns.

inline constexpr size_t kLanes = kVector / 2;

class LaneDecoder {
 public:
  explicit LaneDecoder(const DecodeTable& table)
      : symbols_(table.symbols),
        lengths_{LoadV(&table.lengths[0]), LoadV(&table.lengths[64])},
        long_lengths_{LoadV(&table.long_lengths[0]), LoadV(&table.long_lengths[64])},
        limits_{Splat16(table.limits[0]), Splat16(table.limits[1]), Splat16(table.limits[2])},
        rank_offsets_(Splat128(Load<uint64_t>(&table.rank_offsets[0]),
                               Load<uint64_t>(&table.rank_offsets[8]))) {}

  static V Splat16(uint16_t value) { return _mm512_set1_epi16(static_cast<int16_t>(value)); }

  // Comparisons into masks would take half as long again.
  V LengthOfNext(V bits) const {
    V below[3];
    for (size_t i = 0; i < 3; ++i)
      below[i] = _mm512_min_epu16(_mm512_subs_epu16(limits_[i], bits), Splat16(1));
    const V up_to_8 = LookUp(lengths_, _mm512_srli_epi16(bits, 9));
    return _mm512_add_epi8(Add32(Add32(below[0], below[1]), below[2]), up_to_8);
  }

  // The length of the next code in fewer steps, for a table with `has_few_long`.
  V LengthOfNextShort(V bits) const {
    const V index = _mm512_min_epu16(_mm512_srli_epi16(bits, 5), Splat16(127));
    return _mm512_max_epu8(LookUp(lengths_, _mm512_srli_epi16(bits, 9)),
                           LookUp(long_lengths_, index));
  }

  // The rank is the lower byte of each lane.
  V RankOfNext(V bits, V length) const {
    return _mm512_add_epi8(_mm512_shldv_epi16(_mm512_setzero_si512(), bits, length),
                           _mm512_shuffle_epi8(rank_offsets_, length));
  }

  V SymbolPairs(V first_ranks, V second_ranks) const {
    return symbols_.At(_mm512_shrdi_epi16(_mm512_slli_epi16(first_ranks, 8), second_ranks, 8));
  }

 private:
  static V LookUp(const V* table, V indexes) {
    return _mm512_maskz_permutex2var_epi8(0x5555'5555'5555'5555, table[0], indexes, table[1]);
  }

  ByteTable symbols_;
  V lengths_[2];
  V long_lengths_[2];
  V limits_[3];
  V rank_offsets_;
};

// kLanes streams, which are read from their ends to their starts.
struct LaneCursors {
  const uint8_t* base;
  V offsets;  // From `base` to the 8 bytes that end with a stream's next bit.
  V used;     // How many bits at the top of those bytes have been decoded.
  V ends;     // The offsets of finished streams.
  uint16_t stored_offsets[kLanes];
};

inline bool OpenLanes(std::span<const Bytes> streams, LaneCursors& cursors) {
  // A finished stream has an offset above 0, which is where a stream that runs over gets stuck.
  cursors.base = streams[0].data() - 9;
  uint16_t lanes[3][kLanes];
  for (size_t i = 0; i < kLanes; ++i) {
    const auto start = static_cast<size_t>(streams[i].data() - cursors.base);
    if (start + streams[i].size() > UINT16_MAX) return false;
    lanes[0][i] = static_cast<uint16_t>(start + streams[i].size() - 8);
    lanes[1][i] = static_cast<uint16_t>(std::countl_zero(streams[i].back()) + 1);
    lanes[2][i] = static_cast<uint16_t>(start - 8);
  }
  cursors.offsets = LoadV(lanes[0]);
  StoreV(cursors.stored_offsets, cursors.offsets);
  cursors.used = LoadV(lanes[1]);
  cursors.ends = LoadV(lanes[2]);
  return true;
}

inline __m128i LoadTwo(const uint8_t* base, const volatile uint16_t* offsets) {
  const __m128i first = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(base + offsets[0]));
  return _mm_insert_epi64(first, Load<int64_t>(base + offsets[1]), 1);
}

// Single loads, since the gather instruction is slower on most processors.
inline V LoadEight(const uint8_t* base, const volatile uint16_t* offsets) {
  const __m256i low = _mm256_set_m128i(LoadTwo(base, offsets + 2), LoadTwo(base, offsets));
  const __m256i high = _mm256_set_m128i(LoadTwo(base, offsets + 6), LoadTwo(base, offsets + 4));
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

// The next 48 bits of each stream, the first 16 in `words[0]`.
__attribute__((always_inline)) inline void LoadWords(const LaneCursors& cursors, V* words) {
  // Through a volatile pointer, or the compiler would take the vector apart, which is slower.
  const volatile uint16_t* const offsets = cursors.stored_offsets;
  V now[4];
  for (size_t i = 0; i < 4; ++i) now[i] = LoadEight(cursors.base, offsets + 8 * i);
  for (size_t round = 0; round < 2; ++round) {
    V next[4];
    for (size_t i = 0; i < 2; ++i) {
      next[i] = _mm512_permutex2var_epi16(now[2 * i], LoadV(&kIndexes<2, 0, 2>), now[2 * i + 1]);
      next[i + 2] =
          _mm512_permutex2var_epi16(now[2 * i], LoadV(&kIndexes<2, 1, 2>), now[2 * i + 1]);
    }
    for (size_t i = 0; i < 4; ++i) now[i] = next[i];
  }
  for (size_t i = 0; i < 3; ++i)
    words[i] = _mm512_shldv_epi16(now[3 - i], now[2 - i], cursors.used);
}

// Decodes 4 symbols of each stream for each of `kRounds`, from one load. `quads[i][round]` gets
// those of 16 streams. False, with the cursors as they were, if the symbols take more bits than
// were loaded.
template <size_t kRounds>
__attribute__((always_inline)) inline bool TryDecode(const LaneDecoder& decoder, LaneCursors& lanes,
                                                     V (*quads)[16], size_t round) {
  V bits[3];
  LoadWords(lanes, bits);
  V taken = Splat64(0);
#pragma GCC unroll 2
  for (size_t end = round + kRounds; round < end; ++round) {
    V ranks[4];
#pragma GCC unroll 4
    for (V& rank : ranks) {
      const V length =
          kRounds > 1 ? decoder.LengthOfNextShort(bits[0]) : decoder.LengthOfNext(bits[0]);
      rank = decoder.RankOfNext(bits[0], length);
      taken = _mm512_add_epi16(taken, length);
      bits[0] = _mm512_shldv_epi16(bits[0], bits[1], length);
      bits[1] = _mm512_shldv_epi16(bits[1], bits[2], length);
      bits[2] = ShiftLeft16(bits[2], length);
    }
    const V first = decoder.SymbolPairs(ranks[0], ranks[1]);
    const V second = decoder.SymbolPairs(ranks[2], ranks[3]);
    quads[0][round] = _mm512_permutex2var_epi16(first, LoadV(&kIndexes<2, 0, 0>), second);
    quads[1][round] = _mm512_permutex2var_epi16(first, LoadV(&kIndexes<2, 16, 0>), second);
  }
  if (kRounds > 1 && _mm512_cmpgt_epu16_mask(taken, LaneDecoder::Splat16(48)) != 0) return false;
  const V used = _mm512_add_epi16(lanes.used, taken);
  lanes.offsets = _mm512_subs_epu16(lanes.offsets, _mm512_srli_epi16(used, 3));
  lanes.used = And(used, LaneDecoder::Splat16(7));
  StoreV(lanes.stored_offsets, lanes.offsets);
  return true;
}

// Transposes 16 by 16 lanes of 32 bits, and stores the rows `stride` apart.
inline void StoreTransposed(const V* rows, uint8_t* out, size_t stride) {
  V now[16];
  for (size_t i = 0; i < 16; ++i) now[i] = rows[i];
#pragma GCC unroll 4
  for (size_t round = 0; round < 4; ++round) {
    V next[16];
    for (size_t i = 0; i < 8; ++i) {
      next[2 * i] = _mm512_permutex2var_epi32(now[i], LoadV(&kIndexes<4, 0, 0>), now[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_epi32(now[i], LoadV(&kIndexes<4, 8, 0>), now[i + 8]);
    }
    for (size_t i = 0; i < 16; ++i) now[i] = next[i];
  }
  for (size_t i = 0; i < 16; ++i) StoreV(out + i * stride, now[i]);
}

inline bool DecodeStreams(const DecodeTable& table, LaneStreams streams, size_t count, uint8_t* out,
                          ReadAhead& ahead) {
  const LaneDecoder decoder(table);
  LaneCursors cursors[2];
  if (!OpenLanes(streams.first(kLanes), cursors[0]) || !OpenLanes(streams.last(kLanes), cursors[1]))
    return false;
  // At under 4 bits a symbol, 8 symbols nearly always fit what one load gives.
  const bool is_short =
      table.has_few_long && static_cast<size_t>(streams.back().data() - streams.front().data()) <
                                kLaneStreams * count / 2;
  for (size_t done = 0; done < count; done += 64) {
    const size_t lines = ahead.next < ahead.end ? 4 * ahead.lines : 0;
    uintptr_t next = ahead.next;
    V quads[4][16];
    for (size_t round = 0; round < 16; round += 2) {
      next = Prefetch(next, 2 * lines);
      const bool has_first = is_short && TryDecode<2>(decoder, cursors[0], quads, round);
      const bool has_second = is_short && TryDecode<2>(decoder, cursors[1], quads + 2, round);
      for (size_t single = round; single < round + 2 && !(has_first && has_second); ++single) {
        if (!has_first) TryDecode<1>(decoder, cursors[0], quads, single);
        if (!has_second) TryDecode<1>(decoder, cursors[1], quads + 2, single);
      }
    }
    ahead.next = next;
    for (size_t i = 0; i < 4; ++i) StoreTransposed(quads[i], out + 16 * i * count + done, count);
  }
  V unfinished = Splat64(0);
  for (const LaneCursors& lanes : cursors)
    unfinished = Or(unfinished, Or(lanes.used, Xor(lanes.offsets, lanes.ends)));
  return IsZero(unfinished);
}
