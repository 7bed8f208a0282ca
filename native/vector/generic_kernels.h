// The kernels of kernels.h, over vector operations. kernels.cc includes this once for each
// instruction set, after that set's operations.

inline constexpr size_t kVector = sizeof(V);
inline constexpr size_t kVectorsInGroup = kGroupBytes / kVector;
inline constexpr uint64_t kEachByte = 0x0101'0101'0101'0101;

inline uint64_t SumOfLanes(V v) {
  uint64_t lanes[kVector / 8];
  StoreV(lanes, v);
  uint64_t sum = 0;
  for (const uint64_t lane : lanes) sum += lane;
  return sum;
}

// log2(kWidth) rounds of Unzip turn kWidth vectors of elements into one vector for each plane.
template <size_t kWidth, bool kHashes>
Hash ScanAs(Bytes tile, const HashKey* key, uint8_t* planes, size_t stride) {
  constexpr size_t kCount = kWidth == 0 ? kVectorsInGroup : kWidth;
  V sums[4] = {Splat64(0), Splat64(0), Splat64(0), Splat64(0)};
  for (size_t at = 0; at < tile.size(); at += kCount * kVector) {
    V now[kCount];
    for (size_t i = 0; i < kCount; ++i) {
      const size_t offset = at + i * kVector;
      if (i % kVectorsInGroup == 0) PrefetchBeyond(tile.data() + offset);
      now[i] = LoadV(tile.data() + offset);
      for (size_t sum = 0; kHashes && sum < 4; ++sum) {
        const V keys = LoadV(key->data() + (offset + sum * kGroupBytes) / 4);
        sums[sum] = AddProductOfHalves(sums[sum], Add32(now[i], keys));
      }
    }
    for (size_t round = 1; round < kWidth; round *= 2) {
      V next[kCount];
      for (size_t i = 0; i < kCount / 2; ++i)
        Unzip(now[2 * i], now[2 * i + 1], next[i], next[i + kCount / 2]);
      for (size_t i = 0; i < kCount; ++i) now[i] = next[i];
    }
    for (size_t i = 0; i != kWidth; ++i) StoreV(planes + i * stride + at / kCount, now[i]);
  }
  return {SumOfLanes(sums[0]), SumOfLanes(sums[1]), SumOfLanes(sums[2]), SumOfLanes(sums[3])};
}

template <size_t kWidth>
Hash ScanWidth(Bytes tile, const HashKey* key, uint8_t* planes, size_t stride) {
  return key == nullptr ? ScanAs<kWidth, false>(tile, key, planes, stride)
                        : ScanAs<kWidth, true>(tile, key, planes, stride);
}

inline Hash Scan(Bytes tile, const HashKey* key, size_t width, uint8_t* planes, size_t stride) {
  if (width == 1) return ScanWidth<1>(tile, key, planes, stride);
  if (width == 2) return ScanWidth<2>(tile, key, planes, stride);
  if (width == 4) return ScanWidth<4>(tile, key, planes, stride);
  if (width == 8) return ScanWidth<8>(tile, key, planes, stride);
  return ScanWidth<0>(tile, key, planes, stride);
}

template <size_t kWidth, bool kStreams>
void JoinAs(std::span<const uint8_t* const> planes, size_t first, size_t end, uint8_t* out) {
  const uint8_t* from[kWidth];  // A local copy, which the stores cannot alias.
  for (size_t i = 0; i < kWidth; ++i) from[i] = planes[i];
  for (size_t at = first; at < end; at += kVector) {
    V now[kWidth];
    for (size_t i = 0; i < kWidth; ++i) now[i] = LoadV(from[i] + at);
    for (size_t round = 1; round < kWidth; round *= 2) {
      V next[kWidth];
      for (size_t i = 0; i < kWidth / 2; ++i)
        Zip(now[i], now[i + kWidth / 2], next[2 * i], next[2 * i + 1]);
      for (size_t i = 0; i < kWidth; ++i) now[i] = next[i];
    }
    for (size_t i = 0; i < kWidth; ++i) {
      uint8_t* const to = out + at * kWidth + i * kVector;
      if (kStreams) {
        StreamV(to, now[i]);
      } else {
        PrefetchBeyond(to);
        StoreV(to, now[i]);
      }
    }
  }
}

template <size_t kWidth>
void JoinWidth(std::span<const uint8_t* const> planes, size_t count, uint8_t* out, bool streams) {
  const size_t to_line = -reinterpret_cast<uintptr_t>(out) % 64;
  streams = streams && to_line % kWidth == 0;
  const size_t first = streams ? std::min(count, to_line / kWidth) : 0;
  const size_t end = first + RoundDown(count - first, kVector);
  plain::JoinRange(planes, 0, first, out);
  (streams ? JoinAs<kWidth, true> : JoinAs<kWidth, false>)(planes, first, end, out);
  plain::JoinRange(planes, end, count, out);
}

inline void Join(std::span<const uint8_t* const> planes, size_t count, uint8_t* out, bool streams) {
  if (planes.size() == 1) return JoinWidth<1>(planes, count, out, streams);
  if (planes.size() == 2) return JoinWidth<2>(planes, count, out, streams);
  if (planes.size() == 4) return JoinWidth<4>(planes, count, out, streams);
  if (planes.size() == 8) return JoinWidth<8>(planes, count, out, streams);
  plain::Join(planes, count, out, streams);
}

inline uint64_t Carries(Bytes bytes, uint64_t mask, uint64_t addend) {
  const V masks = Splat64(mask);
  const V addends = Splat64(addend);
  V carries[2] = {Splat64(0), Splat64(0)};
  for (; bytes.size() >= 2 * kVector; bytes = bytes.subspan(2 * kVector)) {
    for (size_t i = 0; i < 2; ++i)
      carries[i] = Or(carries[i], Add64(And(LoadV(&bytes[i * kVector]), masks), addends));
  }
  uint64_t lanes[kVector / 8];
  StoreV(lanes, Or(carries[0], carries[1]));
  uint64_t all = plain::Carries(bytes, mask, addend);
  for (const uint64_t lane : lanes) all |= lane;
  return all;
}

inline size_t CountCollisions(const uint8_t* bytes, size_t groups, size_t stride) {
  static_assert(kComparedGroups * (kComparedGroups - 1) / 2 < 256, "each count fits a byte");
  size_t total = 0;
  for (size_t part = 0; part < kGroupBytes; part += kVector) {
    V loaded[kComparedGroups];
    V counts = Splat64(0);
    for (size_t a = 0; a < groups; ++a) {
      loaded[a] = LoadV(bytes + a * stride + part);
      for (size_t b = 0; b < a; ++b) counts = CountEqual8(counts, loaded[a], loaded[b]);
    }
    total += SumOfLanes(SumBytes64(counts));
  }
  return total;
}

inline bool GroupIs(const uint8_t* group, V value) {
  V differences = Xor(LoadV(group), value);
  for (size_t i = 1; i < kVectorsInGroup; ++i)
    differences = Or(differences, Xor(LoadV(group + i * kVector), value));
  return IsZero(differences);
}

inline size_t FindRun(Bytes bytes) {
  for (size_t at = 0; at + kGroupBytes <= bytes.size(); at += kGroupBytes) {
    if (GroupIs(&bytes[at], Splat8(bytes[at]))) return at;
  }
  return bytes.size();
}

inline size_t FindTriple(Bytes bytes, const uint8_t* triple) {
  const V wanted[3] = {Splat8(triple[0]), Splat8(triple[1]), Splat8(triple[2])};
  size_t at = 0;
  for (; at + kVector + 2 <= bytes.size(); at += kVector) {
    V differences = Xor(LoadV(&bytes[at]), wanted[0]);
    for (size_t i = 1; i < 3; ++i)
      differences = Or(differences, Xor(LoadV(&bytes[at + i]), wanted[i]));
    if (HasZero8(differences)) break;
  }
  return at + plain::FindTriple(bytes.subspan(at), triple);
}

inline size_t RunLength(Bytes bytes, uint8_t value) {
  const uint64_t word = value * kEachByte;
  size_t at = 0;
  while (at + kGroupBytes <= bytes.size() && GroupIs(&bytes[at], Splat64(word))) at += kGroupBytes;
  for (; at + 8 <= bytes.size(); at += 8) {
    if (const uint64_t differences = Load<uint64_t>(&bytes[at]) ^ word; differences != 0)
      return at + static_cast<size_t>(std::countr_zero(differences)) / 8;
  }
  return at + plain::RunLength(bytes.subspan(at), value);
}

// Neighbouring codes are merged, the later one above the earlier, in lanes of 16, 32 and 64 bits:
//
//   bytes    |.....ddd|......cc|....bbbb|.....aaa|
//   16 bits  |...........dddcc |.........bbbbaaa |
//   32 bits  |......................dddccbbbbaaa |
//
// Short codes begin in bytes, so 8 make a lane. Long ones begin in 16 bits, so 4 make a lane.
// `pair_lengths` has the length of each 16 bits.
inline V MergeTo64(V pairs, V pair_lengths) {
  const V low16 = Splat64(0x0000'ffff'0000'ffff);
  const V low32 = Splat64(0xffff'ffff);
  const V quads = Or(And(pairs, low16), ShiftLeft32(Upper32(pairs), And(pair_lengths, low16)));
  return Or(And(quads, low32), ShiftLeft64(Upper64(quads), SumBytes64(And(pair_lengths, low32))));
}

// False, with nothing written, unless each two codes fit 16 bits and each eight fit 56.
inline bool TryPutShort(LaneWriter& writer, V values, V lengths) {
  const V pair_lengths = SumBytes16(lengths);
  const V lane_lengths = SumBytes64(lengths);
  // The additions carry into bit 8 of each length that is past its limit.
  const V past_limits = Or(Add64(pair_lengths, Splat64((255 - 16) * 0x0001'0001'0001'0001)),
                           Add64(lane_lengths, Splat64(255 - 56)));
  if (!IsZero(And(past_limits, Splat64(0xff00'ff00'ff00'ff00)))) return false;
  const V low8 = Splat64(0x00ff'00ff'00ff'00ff);
  const V pairs = Or(And(values, low8), ShiftLeft16(Upper16(values), And(lengths, low8)));
  writer.Put<true>(MergeTo64(pairs, pair_lengths), lane_lengths);
  return true;
}

// False, with nothing written, if a length is kNoCode.
inline bool TryPutLong(LaneWriter& writer, V values, V lengths) {
  if (!IsZero(And(lengths, Splat8(CodeTable::kNoCode)))) return false;
  const V first = WidenFirst(lengths);
  const V second = WidenSecond(lengths);
  writer.Put<false>(MergeTo64(WidenFirst(values), first), SumBytes64(first));
  writer.Put<false>(MergeTo64(WidenSecond(values), second), SumBytes64(second));
  return true;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the writer stores to `out`.
inline uint8_t* EncodeStream(const CodeTable& table, Bytes symbols, uint8_t* out,
                             ReadAhead& ahead) {
  const CodeLookup lookup(table);
  const bool is_short = table.is_short;
  const size_t lines = ahead.next < ahead.end ? ahead.lines : 0;
  uintptr_t next = ahead.next;
  LaneWriter writer(BitWriter{out});
  size_t left = symbols.size();
  for (; lookup.is_fast() && left >= kVector; left -= kVector) {
    if (left % kGroupBytes < kVector) next = Prefetch(next, lines);
    V values;
    V lengths;
    lookup.Find(Reverse(LoadV(symbols.data() + left - kVector)), values, lengths);
    if ((is_short && TryPutShort(writer, values, lengths)) || TryPutLong(writer, values, lengths))
        [[likely]]
      continue;
    BitWriter scalar = writer.ToScalar();
    if (!scalar.PutBackwards(table, symbols.subspan(left - kVector, kVector))) return nullptr;
    writer = LaneWriter(scalar);
  }
  ahead.next = next;
  BitWriter scalar = writer.ToScalar();
  return scalar.PutBackwards(table, symbols.first(left)) ? scalar.Close() : nullptr;
}

#ifdef __x86_64__

// Carry-less multiplication moves kFoldBytes on by as many, where they are added to those there.
template <bool kCopies>
void FoldAs(Bytes bytes, uint32_t state, uint8_t* folded, uint8_t* copy) {
  constexpr size_t kSums = kFoldBytes / kVector;
  constexpr uint64_t kForLow = kCrc32cPolynomial.PowerOfX(8 * kFoldBytes + 31);
  constexpr uint64_t kForHigh = kCrc32cPolynomial.PowerOfX(8 * kFoldBytes - 33);
  const V factors = Splat128(kForLow, kForHigh);
  const uint32_t first[kVector / 4] = {state};
  V sums[kSums];
  for (size_t i = 0; i < kSums; ++i) sums[i] = i == 0 ? LoadV(first) : Splat64(0);
  for (size_t at = 0;;) {
    for (size_t i = 0; i < kSums; ++i, at += kVector) {
      if (i % kVectorsInGroup == 0) PrefetchBeyond(bytes.data() + at);
      const V loaded = LoadV(bytes.data() + at);
      if (kCopies) StreamV(copy + at, loaded);
      sums[i] = Xor(sums[i], loaded);
    }
    if (at == bytes.size()) break;
    for (size_t i = 0; i < kSums; ++i) sums[i] = MultiplyCarryless(sums[i], factors);
  }
  for (size_t i = 0; i < kSums; ++i) StoreV(folded + i * kVector, sums[i]);
}

inline void FoldCrc32c(Bytes bytes, uint32_t state, uint8_t* folded, uint8_t* copy) {
  (copy == nullptr ? FoldAs<false> : FoldAs<true>)(bytes, state, folded, copy);
}

#endif

inline constexpr Kernels kCommon = {"",      Scan,       Join,      Carries,     CountCollisions,
                                    FindRun, FindTriple, RunLength, EncodeStream};
