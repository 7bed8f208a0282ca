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
  if (type.codec.IsSeekable() || chunk.file == StoredChunk::kZeros) {
    if (chunk.first > chunk_bytes || chunk.length > chunk_bytes - chunk.first ||
        (chunk.first | chunk.length) % type.grid.item_size() != 0) {
      throw Corrupt("a chunk of ", chunk_bytes, " bytes is stored with ", chunk.length);
    }
    piece.kind = Piece::Kind::kVerbatim;
    piece.part.first = chunk.first;
    piece.part.size = chunk.length;
    return AddVerbatim(piece);
  }
  if (WantedOf(piece.part, target).size == 0) return;
  if (type.codec.IsStreamable()) {
    if (std::max<uint64_t>(chunk.length, chunk_bytes) > kMaxChunkBytes)
      piece.kind = Piece::Kind::kStreamed;
  } else if (chunk_bytes > kMaxChunkBytes || chunk.length > kMaxEncodedChunkBytes) {
    // It would never get its transfer memory.
    throw Corrupt("a chunk of ", chunk_bytes, " bytes is stored with ", chunk.length);
  }
  piece.place = PlaceOf(piece.part, target);
  pieces_.push_back(piece);
}

// In pieces that threads can share, each cut down to what is wanted of it.
void ReadPlan::AddVerbatim(const Piece& all) {
  const ChunkPart wanted = WantedOf(all.part, *all.target);
  for (size_t done = 0; done < wanted.size; done += kMaxChunkBytes) {
    Piece piece = all;
    piece.part.first = wanted.first + done;
    piece.part.size = std::min(kMaxChunkBytes, wanted.size - done);
    piece.part = WantedOf(piece.part, *all.target);
    piece.offset += piece.part.first - all.part.first;
    piece.length = piece.part.size;
    if (piece.length > 0) pieces_.push_back(piece);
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
