#include "restore/read_plan.h"

#include <algorithm>

namespace tensorkeep {

void ReadPlan::AddArray(const ReadTarget& target) {
  const StoredArray& array = checkpoint_.index.arrays[target.array];
  for (const StoredChunk& chunk : array.chunks)
    AddChunk(checkpoint_.index.types[array.type], target, chunk);
}

void ReadPlan::AddChunk(const ArrayType& type, const ReadTarget& target, const StoredChunk& chunk) {
  const size_t chunk_bytes = type.grid.chunk_bytes();
  Piece piece{.kind = Piece::Kind::kEncoded,
              .stored = &chunk,
              .target = &target,
              .part = {&type, chunk.number, 0, chunk_bytes},
              .offset = chunk.offset,
              .length = chunk.length};
  if (type.codec.IsSeekable() || chunk.file == StoredChunk::kZeros) return AddSeekable(piece);
  if (WantedOf(piece.part, target).size == 0) return;
  if (type.codec.IsStreamable()) {
    if (std::max<uint64_t>(chunk.length, chunk_bytes) > kMaxChunkBytes)
      piece.kind = Piece::Kind::kStreamed;
  } else if (chunk_bytes > kMaxChunkBytes || chunk.length > kMaxEncodedChunkBytes) {
    // It would never get its transfer memory.
    throw Corrupt("a chunk of ", chunk_bytes, " bytes is stored with ", chunk.length);
  }
  piece.destination = DestinationOf(piece.part, target);
  pieces_.push_back(piece);
}

// In pieces that threads can share, each cut down to what is wanted of it.
void ReadPlan::AddSeekable(Piece all) {
  const StoredChunk& chunk = *all.stored;
  const ArrayType& type = *all.part.type;
  const size_t item_size = type.grid.item_size();
  const bool is_packed = type.codec.packing.kind != Packing::Kind::kNone;
  const size_t item_bits = is_packed ? type.codec.packing.bits : 8 * item_size;
  // The last byte of packed elements may have bits to spare.
  const size_t room = all.part.size - std::min<uint64_t>(chunk.first, all.part.size);
  const size_t count = std::min<uint64_t>(8 * chunk.length / item_bits, room / item_size);
  if (chunk.first % item_size != 0 || DivideRoundingUp(count * item_bits, 8) != chunk.length)
    throw Corrupt("a chunk of ", all.part.size, " bytes is stored with ", chunk.length);
  if (count == 0) return;
  all.kind = is_packed ? Piece::Kind::kPacked : Piece::Kind::kVerbatim;
  all.part.first = chunk.first;
  all.part.size = count * item_size;

  const ChunkPart wanted = WantedOf(all.part, *all.target);
  if (type.codec.check == ChunkCodec::Check::kCrc32 && wanted.size == all.part.size)
    all.check = &checks_.emplace_back(chunk.length, chunk.checksum.value_or(0));
  const size_t step = RoundDown(kMaxChunkBytes, item_size);
  for (size_t done = 0; done < wanted.size; done += step) {
    Piece piece = all;
    piece.part.first = wanted.first + done;
    piece.part.size = std::min(step, wanted.size - done);
    piece.part = WantedOf(piece.part, *all.target);
    if (piece.part.size == 0) continue;
    const size_t first_bit = (piece.part.first - all.part.first) / item_size * item_bits;
    piece.offset += first_bit / 8;
    piece.first_bit = static_cast<uint8_t>(first_bit % 8);
    piece.length = DivideRoundingUp(piece.first_bit + piece.part.size / item_size * item_bits, 8);
    pieces_.push_back(piece);
  }
}

std::vector<Extent> ReadPlan::GroupIntoExtents() {
  std::ranges::sort(pieces_, {},
                    [](const Piece& piece) { return std::pair(piece.stored->file, piece.offset); });
  size_t total = 0;
  for (const Piece& piece : pieces_) total += piece.length;
  const size_t size_limit = std::clamp(total / 32, 256 * kKiB, kMaxChunkBytes);
  std::vector<Extent> extents;
  for (const Piece& piece : pieces_) {
    if (extents.empty() || !extents.back().TryToAdd(piece, size_limit)) {
      extents.emplace_back(checkpoint_, piece);
    }
  }
  // Pinned files were written side by side, so this is close to their order on the disk. Others may
  // be too many to keep open, and are read one after the other.
  const auto is_pinned = [&](const Extent& extent) {
    return checkpoint_.files->IsPinned(extent.file());
  };
  if (std::ranges::all_of(extents, is_pinned))
    std::ranges::stable_sort(extents, {}, &Extent::offset);
  return extents;
}

}  // namespace tensorkeep
