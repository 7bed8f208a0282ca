#include "restore/read_plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "storage/files.h"

namespace tensorkeep {
namespace {

// The most bytes of a slice that count as small.
constexpr size_t kSmallSliceBytes = 64 * kKiB;

// Rows are read in one go if the gap between them takes less time than another call.
constexpr size_t kMaxLocalGap = 4 * kKiB;
constexpr size_t kMaxRemoteGap = 256 * kKiB;

size_t StoredBitsOf(const ArrayType& type) {
  const Packing& packing = type.codec.packing;
  return packing.kind != Packing::Kind::kNone ? packing.bits : 8 * type.grid.item_size();
}

// The piece for a part of a seekable one.
Piece CutDown(const Piece& all, const ChunkPart& part) {
  const size_t item_size = part.type->grid.item_size();
  const size_t item_bits = StoredBitsOf(*part.type);
  const size_t first_bit = (part.first - all.part.first) / item_size * item_bits;
  Piece piece = all;
  piece.part = part;
  piece.offset += first_bit / 8;
  piece.first_bit = static_cast<uint8_t>(first_bit % 8);
  piece.length = DivideRoundingUp(piece.first_bit + part.size / item_size * item_bits, 8);
  return piece;
}

// Whether a tile goes to memory that stands for a file, as an export's does.
bool IsTileForFile(const Piece& piece) {
  return piece.part.type->grid.is_tile() &&
         std::ranges::any_of(piece.target->shards, [](const Shard& shard) {
           return shard.memory->address() == nullptr && !shard.memory->copies_by_dma();
         });
}

std::vector<Extent> InOrderOfTargets(std::vector<Extent> extents) {
  std::vector<std::tuple<const ReadTarget*, std::vector<size_t>, size_t>> places;
  places.reserve(extents.size());
  for (const Extent& extent : extents)
    places.emplace_back(extent.first_piece().target, StartOf(extent.first_piece().part),
                        places.size());
  std::ranges::sort(places);
  std::vector<Extent> sorted;
  sorted.reserve(extents.size());
  for (const auto& [target, start, number] : places) sorted.push_back(std::move(extents[number]));
  return sorted;
}

}  // namespace

ReadPlan::ReadPlan(const OpenCheckpoint& checkpoint, CacheUse cache, HeldChunks* held)
    : checkpoint_(checkpoint),
      cache_(cache),
      held_(held),
      is_local_(IsLocal(checkpoint.files->directory())) {}

void ReadPlan::AddArray(const ReadTarget& target) {
  const ArrayIndex& index = checkpoint_.index;
  const ArrayType& type = index.types[index.arrays[target.array].type];
  const auto [first, end] = ChunksWanted(type.grid, target);
  for (const StoredChunk& chunk : index.ChunksOf(target.array)) {
    if (!type.tiles.empty() || (chunk.number >= first && chunk.number < end))
      AddChunk(index.TypeOf(chunk), target, chunk);
  }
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
    if (std::max<uint64_t>(chunk.length, chunk_bytes) > kMaxChunkBytes || piece.HasDescriptor())
      piece.kind = Piece::Kind::kStreamed;
  } else if (chunk_bytes > kMaxChunkBytes || chunk.length > kMaxEncodedChunkBytes) {
    // It would never get its transfer memory.
    throw Corrupt("a chunk of ", chunk_bytes, " bytes is stored with ", chunk.length);
  }
  piece.destination = DestinationOf(piece.part, target);
  piece.cached.is_wanted =
      cache_.owner != 0 && piece.kind == Piece::Kind::kEncoded && LeavesSomeOf(piece.part, target);
  if (held_ != nullptr && target.data != nullptr && piece.kind == Piece::Kind::kEncoded &&
      checkpoint_.index.FingerprintOf(chunk) != nullptr) {
    piece.held = held_;
    piece.may_be_held = held_->WasDelivered({checkpoint_.index, chunk, target});
  }
  pieces_.push_back(piece);
}

// In pieces that threads can share, each cut down to what is wanted of it.
void ReadPlan::AddSeekable(Piece all) {
  const StoredChunk& chunk = *all.stored;
  const ArrayType& type = *all.part.type;
  const size_t item_size = type.grid.item_size();
  const bool is_packed = type.codec.packing.kind != Packing::Kind::kNone;
  const size_t item_bits = StoredBitsOf(type);
  // The last byte of packed elements may have bits to spare.
  const size_t room = all.part.size - std::min<uint64_t>(chunk.first, all.part.size);
  const size_t count = std::min<uint64_t>(8 * chunk.length / item_bits, room / item_size);
  if (chunk.first % item_size != 0 || DivideRoundingUp(count * item_bits, 8) != chunk.length)
    throw Corrupt("a chunk of ", all.part.size, " bytes is stored with ", chunk.length);
  if (count == 0) return;
  all.kind = is_packed ? Piece::Kind::kPacked : Piece::Kind::kVerbatim;
  all.part.first = chunk.first;
  all.part.size = count * item_size;

  const size_t all_end = all.part.first + all.part.size;
  if (const Rows* rows = all.target->rows.get()) {
    const auto add = [&](size_t first, size_t end) {
      AddRange(all, std::max(first, all.part.first), std::min(end, all_end));
    };
    return rows->ForEachRange(type, chunk.number, is_local_ ? kMaxLocalGap : kMaxRemoteGap, add);
  }
  const ChunkPart wanted = WantedOf(all.part, *all.target);
  if (wanted.size == 0) return;
  const size_t end = wanted.first + wanted.size;
  const bool is_whole = wanted.size == all.part.size;
  if (type.codec.check == ChunkCodec::Check::kCrc32 && is_whole)
    all.check = &checks_.emplace_back(chunk.length, chunk.checksum.value_or(0));
  if (!cache_.reads_ahead || is_whole || wanted.size > kSmallSliceBytes)
    return AddRange(all, wanted.first, end);
  // The surroundings lie on a grid, so that the next slice asks the cache for the same ones.
  const size_t step = RoundDown(kReadAheadBytes, item_size);
  for (size_t at = all.part.first + RoundDown(wanted.first - all.part.first, step); at < end;
       at += step) {
    pieces_.push_back(CutDown(all, {&type, chunk.number, at, std::min(step, all_end - at)}));
    pieces_.back().cached.is_wanted = true;
  }
}

void ReadPlan::AddRange(const Piece& all, size_t first, size_t end) {
  const ReadTarget& target = *all.target;
  const bool is_for_handle = target.rows || (cache_.owner != 0 && !target.shards.empty());
  const size_t step = RoundDown(kMaxChunkBytes, all.part.type->grid.item_size());
  for (size_t at = first; at < end; at += step) {
    ChunkPart part{all.part.type, all.part.chunk, at, std::min(step, end - at)};
    if (!target.rows) part = WantedOf(part, target);
    if (part.size == 0) continue;
    pieces_.push_back(CutDown(all, part));
    pieces_.back().is_scattered = is_for_handle && is_local_ && part.size <= kSmallSliceBytes &&
                                  all.stored->file != StoredChunk::kZeros;
  }
}

std::vector<Extent> ReadPlan::GroupIntoExtents() {
  const auto place_of = [](const Piece& piece) {
    return std::pair(piece.stored->file, piece.offset);
  };
  if (!std::ranges::is_sorted(pieces_, {}, place_of)) std::ranges::sort(pieces_, {}, place_of);
  size_t total = 0;
  for (const Piece& piece : pieces_) total += piece.length;
  const size_t size_limit = std::clamp(total / 32, 256 * kKiB, kMaxChunkBytes);
  std::vector<Extent> extents;
  for (Piece& piece : pieces_) {
    if (extents.empty() || !extents.back().TryToAdd(piece, size_limit)) {
      extents.emplace_back(checkpoint_, piece);
    }
  }
  // The tiles of an array lie in many files. Read file by file, they would leave every block of an
  // export partly filled until the last.
  if (std::ranges::any_of(pieces_, IsTileForFile)) return InOrderOfTargets(std::move(extents));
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
