#include "engine/read_job.h"

#include <algorithm>
#include <utility>

#include "engine/cast_copy.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

uint64_t EndOf(const StoredChunk& chunk) { return chunk.offset + chunk.length + chunk.padding; }

}  // namespace

ReadJob::ReadJob(ReadRequest request) : request_(std::move(request)) {
  for (const ReadRequest::Target& target : request_.targets) {
    for (const Shard& shard : target.shards) Claim(shard.memory->device());
  }
}

bool ReadJob::Finished() const {
  if (failed() || (!damage_.empty() && !request_.past_damage)) return true;
  return planned_ && next_extent_ == extents_.size() && read_.empty() && running() == 0;
}

std::optional<Task> ReadJob::Next(Lane lane, Resources& resources) {
  if (Finished() || lane == Lane::kCopy) return std::nullopt;
  if (!planned_) {
    if (lane != Lane::kCompute || std::exchange(planning_, true)) return std::nullopt;
    return Task{.run = [this] { Plan(); },
                .finish = [this] { planned_ = true; },
                .uses_caller_memory = true};
  }

  if (lane == Lane::kIo) {
    if (next_extent_ == extents_.size()) return std::nullopt;
    Extent& extent = extents_[next_extent_];
    if (!TryToLend(extent, resources)) return std::nullopt;
    ++next_extent_;
    return Task{.run = [this, &extent] { Read(extent); },
                .finish = [this, &extent] { read_.push_back(&extent); }};
  }

  if (read_.empty()) return std::nullopt;
  Extent& extent = *read_.front();
  read_.pop_front();
  return Task{
      .run = [this, &extent] { Decode(extent); },
      .finish =
          [this, &resources, &extent] {
            TakeBack(extent, resources);
            for (const Damage& damage : std::exchange(extent.damage, {})) Record(damage);
            for (const Piece& piece : extent.pieces) {
              AddProgress(piece.type->grid.BytesInside(piece.index));
            }
          },
      .uses_caller_memory = true,
  };
}

bool ReadJob::TryToLend(Extent& extent, Resources& resources) {
  const size_t size = extent.size + extent.scratch_bytes;
  if (size <= kMaxTransferPerTask) {
    extent.memory = resources.transfer.TryTake(size).value_or(MutableBytes());
  } else if (outsize_extents_ < 2) {  // One to read while the other is decoded.
    extent.own_memory = Pages(size);
    extent.memory = extent.own_memory.bytes();
    if (extent.memory.empty()) throw std::bad_alloc();
    ++outsize_extents_;
  }
  return !extent.memory.empty();
}

void ReadJob::TakeBack(Extent& extent, Resources& resources) {
  if (extent.own_memory.bytes().empty()) return resources.transfer.Give(extent.memory);
  extent.own_memory = Pages();
  --outsize_extents_;
}

void ReadJob::Record(const Damage& damage) {
  if (damage.array) {
    if (array_is_damaged_[*damage.array]) return;
    array_is_damaged_[*damage.array] = true;
  }
  damage_.push_back(damage);
}

void ReadJob::LetGo(Resources& resources) {
  for (Extent* extent : std::exchange(read_, {})) TakeBack(*extent, resources);
  request_.checkpoint.reset();
  request_.targets.clear();
}

void ReadJob::Plan() {
  const ArrayIndex& index = request_.checkpoint->index;
  array_is_damaged_.resize(index.arrays.size());
  for (const ReadRequest::Target& target : request_.targets) {
    const StoredArray& array = index.arrays[target.array];
    const ArrayType& type = request_.types[array.document];
    // Zarr would fill a missing chunk with zeros.
    if (array.chunks.size() != type.grid.chunk_count()) {
      throw Corrupt("the array ", array.name, " should have ", type.grid.chunk_count(),
                    " chunks but has ", array.chunks.size());
    }
    for (const StoredChunk& chunk : array.chunks) {
      // Zarr v2 gives the one chunk of a scalar a coordinate all the same.
      const bool is_v2_scalar = type.codec.is_foreign() && type.grid.rank() == 0;
      const std::optional<size_t> at =
          type.grid.ChunkAt(is_v2_scalar ? std::string_view() : chunk.coordinates);
      if (!at) {
        throw Corrupt("the array ", array.name, " has a chunk that does not fit it");
      }
      AddPiece({&chunk, &target, &type, *at});
    }
    if (request_.fresh_targets && target.data != nullptr) {
      const size_t item_size = target.cast ? target.cast->to_size() : type.grid.item_size();
      AdviseHugePages({target.data, type.grid.whole().Elements() * item_size});
    }
  }
  GroupIntoExtents();
}

void ReadJob::AddPiece(Piece piece) {
  const ChunkGrid& grid = piece.type->grid;
  bool wanted = piece.target->shards.empty();
  if (piece.target->data != nullptr) {
    const std::optional<size_t> offset = grid.OffsetIfContiguous(piece.index);
    if (offset) piece.place = piece.target->data + *offset;
  }
  for (const Shard& shard : piece.target->shards) {
    const std::optional<Region> region =
        Overlap(grid.BoxOf(piece.index), shard.box, grid.item_size());
    wanted |= region.has_value();
    if (region && region->run_bytes == grid.chunk_bytes() && shard.memory->address() != nullptr) {
      piece.place = shard.memory->address() + region->to_offset;
    }
  }
  if (piece.target->cast) piece.place = nullptr;
  if (wanted) pieces_.push_back(piece);
}

void ReadJob::GroupIntoExtents() {
  std::ranges::sort(pieces_, {}, [](const Piece& piece) {
    return std::pair(piece.stored->file, piece.stored->offset);
  });
  size_t total = 0;
  for (const Piece& piece : pieces_) total += piece.stored->length;
  // Both limits keep a task short: the first for reading, the second for decoding.
  const size_t size_limit = std::clamp(total / 32, 256 * kKiB, kMaxChunkBytes);
  size_t decoded_bytes = 0;
  for (const Piece& piece : pieces_) {
    const StoredChunk& chunk = *piece.stored;
    const ChunkGrid& grid = piece.type->grid;
    const uint64_t end = RoundUp(EndOf(chunk), kDirectAlignment);
    decoded_bytes += grid.chunk_bytes();
    if (extents_.empty() || extents_.back().pieces[0].stored->file != chunk.file ||
        chunk.offset > extents_.back().offset + extents_.back().size + kDirectAlignment ||
        end - extents_.back().offset > size_limit || decoded_bytes > 2 * kMaxChunkBytes) {
      extents_.push_back(
          {.pieces = {&piece, 0}, .offset = RoundDown(chunk.offset, kDirectAlignment)});
      decoded_bytes = grid.chunk_bytes();
    }
    Extent& extent = extents_.back();
    extent.pieces = {extent.pieces.data(), extent.pieces.size() + 1};
    extent.size = std::max(extent.size, end - extent.offset);
    if (piece.place == nullptr) {
      extent.scratch_bytes = std::max(extent.scratch_bytes, grid.chunk_bytes());
    }
  }
  // The files were written side by side, so this is close to their order on the disk.
  std::ranges::stable_sort(extents_, {}, &Extent::offset);
}

void ReadJob::Read(Extent& extent) const {
  File* const file = request_.checkpoint->data_files[extent.pieces[0].stored->file].file.get();
  try {
    if (file == nullptr) throw Corrupt("the file is missing");
    extent.size_read = ReadAll(*file, extent.offset, extent.memory.first(extent.size));
  } catch (const Error& error) {
    extent.read_error = error;  // A bad sector costs these arrays, not the others.
  }
}

void ReadJob::Decode(Extent& extent) const {
  for (const Piece& piece : extent.pieces) {
    const StoredChunk& chunk = *piece.stored;
    const std::string& file = request_.checkpoint->data_files[chunk.file].name;
    Bytes decoded;
    try {
      decoded = DecodePiece(piece, extent);
    } catch (const Error& error) {
      extent.damage.push_back(
          {file, error.In(Concat("chunk c", chunk.coordinates, " at byte ", chunk.offset)),
           piece.target->array});
      continue;
    }
    Deliver(piece, decoded);
    const Bytes rest =
        extent.memory.first(extent.size_read).subspan(chunk.offset + chunk.length - extent.offset);
    const Bytes padding = rest.first(std::min<size_t>(rest.size(), chunk.padding));
    if (std::ranges::any_of(padding, [](uint8_t byte) { return byte != 0; })) {
      extent.damage.push_back(
          {file, Corrupt("the padding before byte ", EndOf(chunk), " is not zero")});
    }
  }
}

Bytes ReadJob::DecodePiece(const Piece& piece, const Extent& extent) {
  if (extent.read_error) throw Error(*extent.read_error);
  const auto& [grid, codec, document] = *piece.type;
  const size_t start = piece.stored->offset - extent.offset;
  if (start + piece.stored->length > extent.size_read)
    throw Corrupt("the file ends before it does");
  const Bytes encoded = extent.memory.subspan(start, piece.stored->length);

  const MutableBytes chunk(piece.place != nullptr ? piece.place : &extent.memory[extent.size],
                           grid.chunk_bytes());
  codec.Decode(encoded, piece.stored->checksum, chunk);
  return chunk;
}

// However many shards and replicas want a chunk, it is read and decoded once.
void ReadJob::Deliver(const Piece& piece, Bytes chunk) {
  const ChunkGrid& grid = piece.type->grid;
  const auto& [array, data, shards, cast] = *piece.target;
  if (data != nullptr && cast) {
    CastRegion(*cast, Overlap(grid.BoxOf(piece.index), grid.whole(), 1).value(), chunk.data(),
               data);
  } else if (data != nullptr && piece.place == nullptr) {
    grid.Scatter(chunk.data(), piece.index, data);
  }
  for (const Shard& shard : shards) {
    const std::optional<Region> region =
        Overlap(grid.BoxOf(piece.index), shard.box, cast ? 1 : grid.item_size());
    if (region && cast) {
      CastRegion(*cast, *region, chunk.data(), *shard.memory);
    } else if (region) {
      shard.memory->CopyFromHost(*region, chunk.data());
    }
  }
}

}  // namespace tensorkeep
