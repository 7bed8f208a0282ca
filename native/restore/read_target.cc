#include "restore/read_target.h"

#include <algorithm>
#include <utility>

#include "slicing/chunk_grid.h"
#include "slicing/transpose.h"

namespace tensorkeep {

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, uint8_t* to) {
  elements.ForEachRun([&](size_t from_at, size_t to_at) {
    cast.Run(from + from_at * cast.from_size(), to + to_at * cast.to_size(), elements.run_bytes);
  });
}

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, Memory& to) {
  if (to.address() != nullptr) return CastRegion(cast, elements, from, to.address());
  const size_t size = cast.to_size();
  const size_t most = 512 * kKiB / size;
  if (elements.bytes() > most) {
    for (Region& part : elements.Split(most)) {
      if (!part.axes.empty() && part.axes.back().count == 1) part.axes.pop_back();
      CastRegion(cast, part, from, to);
    }
    return;
  }
  Region to_buffer{.from_offset = elements.from_offset, .run_bytes = elements.run_bytes};
  Region to_memory{.to_offset = elements.to_offset * size, .run_bytes = elements.run_bytes * size};
  for (const Region::Axis& axis : elements.axes) {
    const size_t dense_stride = to_buffer.bytes();
    to_buffer.axes.push_back({axis.count, axis.from_stride, dense_stride});
    to_memory.axes.push_back({axis.count, dense_stride * size, axis.to_stride * size});
  }
  std::vector<uint8_t> buffer(to_memory.bytes());
  CastRegion(cast, to_buffer, from, buffer.data());
  to.CopyFromHost(to_memory, buffer.data());
}

void Uploads::Add(const uint8_t* from, const Region& region, Memory& to) {
  if (to.copies_by_dma()) return copies_.FromHost(from, region, to);
  to.CopyFromHost(region, from);
}

const uint8_t* Uploads::Keep(std::vector<uint8_t> bytes) {
  if (kept_bytes_ >= 2 * kMaxChunkBytes) {
    if (const std::optional<Error> error = WaitForFence([&](const Fence& fence) { Start(fence); }))
      throw Error(*error);
  }
  kept_bytes_ += bytes.size();
  return kept_.emplace_back(std::move(bytes)).data();
}

void Uploads::Start(const Fence& fence) {
  kept_bytes_ = 0;
  const auto kept = std::make_shared<decltype(kept_)>(std::exchange(kept_, {}));
  EnqueueAll(copies_.TakeWork(), [kept, fence](std::optional<Error> error) {
    kept->clear();
    fence(std::move(error));
  });
}

namespace {

// Which of the array's axes comes at a position in the stored order.
size_t AxisAt(const ArrayType& type, size_t position) {
  return type.codec.order.empty() ? position : type.codec.order[position];
}

Box InStoredOrder(const ArrayType& type, const Box& box) {
  Box stored = box;
  for (size_t position = 0; position < box.shape.size(); ++position) {
    stored.start[position] = box.start[AxisAt(type, position)];
    stored.shape[position] = box.shape[AxisAt(type, position)];
  }
  return stored;
}

// The boxes of the array that a part holds, one after the other.
std::vector<Box> BoxesOf(const ChunkPart& part) {
  const ArrayType& type = *part.type;
  const Box chunk = type.grid.BoxOf(part.chunk);
  if (part.IsWhole()) return {chunk};
  const size_t item_size = type.grid.item_size();
  std::vector<Box> boxes =
      BoxesOfRange(InStoredOrder(type, chunk).shape, part.first / item_size, part.size / item_size);
  for (Box& box : boxes) {
    const Box stored = box;
    for (size_t position = 0; position < box.shape.size(); ++position) {
      const size_t axis = AxisAt(type, position);
      box.start[axis] = chunk.start[axis] + stored.start[position];
      box.shape[axis] = stored.shape[position];
    }
  }
  return boxes;
}

template <size_t Width>
void SwapBytes(MutableBytes bytes) {
  for (size_t at = 0; at + Width <= bytes.size(); at += Width) {
    std::reverse(bytes.data() + at, bytes.data() + at + Width);
  }
}

// The elements of a box as they would lie in memory: row-major and little-endian.
std::vector<uint8_t> MakePlain(const ArrayType& type, const Box& box, const uint8_t* bytes) {
  std::vector<uint8_t> plain(box.Elements() * type.grid.item_size());
  std::vector<size_t> axes(box.shape.size());
  for (size_t position = 0; position < axes.size(); ++position)
    axes[AxisAt(type, position)] = position;
  CopyTransposed(InStoredOrder(type, box).shape, axes, type.grid.item_size(), bytes, plain.data());
  const size_t swap_width = type.codec.is_big_endian ? type.codec.width : 0;
  if (swap_width == 2) SwapBytes<2>(plain);
  if (swap_width == 4) SwapBytes<4>(plain);
  if (swap_width == 8) SwapBytes<8>(plain);
  return plain;
}

void DeliverBox(const ChunkGrid& grid, const Box& box, const uint8_t* bytes,
                const ReadTarget& target, Uploads& uploads) {
  if (target.rows)
    return target.rows->Gather(grid, box, bytes, target.cast, target.shards[0].memory->address());
  const std::vector<size_t>& bounds = grid.bounds();
  if (target.cast && target.IsUploaded()) {
    std::vector<uint8_t> converted(box.Elements() * target.cast->to_size());
    // What lies past the end of the array may be any bytes, and is not cast.
    if (const std::optional<Region> inside = OverlapWithin(bounds, box, box, 1))
      CastRegion(*target.cast, *inside, bytes, converted.data());
    const uint8_t* const kept = uploads.Keep(std::move(converted));
    for (const Shard& shard : target.shards) {
      if (const std::optional<Region> region =
              OverlapWithin(bounds, box, shard.box, target.cast->to_size()))
        uploads.Add(kept, *region, *shard.memory);
    }
    return;
  }
  const size_t unit = target.cast ? 1 : grid.item_size();
  if (target.data != nullptr) {
    const std::optional<Region> region = OverlapWithin(bounds, box, grid.whole(), unit);
    if (region && target.cast) CastRegion(*target.cast, *region, bytes, target.data);
    if (region && !target.cast) CopyRegion(*region, bytes, target.data);
  }
  for (const Shard& shard : target.shards) {
    const std::optional<Region> region = OverlapWithin(bounds, box, shard.box, unit);
    if (region && target.cast) CastRegion(*target.cast, *region, bytes, *shard.memory);
    if (region && !target.cast) uploads.Add(bytes, *region, *shard.memory);
  }
}

}  // namespace

bool ReadTarget::IsUploaded() const {
  return std::ranges::any_of(shards, [](const Shard& one) { return one.memory->copies_by_dma(); });
}

std::vector<size_t> StartOf(const ChunkPart& part) { return BoxesOf(part).at(0).start; }

ChunkPart WantedOf(const ChunkPart& part, const ReadTarget& target) {
  const ArrayType& type = *part.type;
  if (target.rows)
    return target.rows->In(type.grid, type.grid.BoxOf(part.chunk)).empty() ? ChunkPart() : part;
  // Another program's chunk can be any amount larger than its array.
  const bool overhangs = type.grid.BytesInside(part.chunk) < type.grid.chunk_bytes();
  if (target.shards.empty() && !overhangs) return part;
  const std::vector<Shard> whole(target.shards.empty() ? 1 : 0, {.box = type.grid.whole()});
  const std::vector<size_t> bounds =
      InStoredOrder(type, {type.grid.whole().start, type.grid.bounds()}).shape;
  size_t first = SIZE_MAX;
  size_t end = 0;
  for (size_t at = part.first; const Box& box : BoxesOf(part)) {
    const Box stored = InStoredOrder(type, box);
    for (const Shard& shard : whole.empty() ? target.shards : whole) {
      const std::optional<Region> region =
          OverlapWithin(bounds, stored, InStoredOrder(type, shard.box), type.grid.item_size());
      if (!region) continue;
      first = std::min(first, at + region->from_offset);
      end = std::max(end, at + region->from_offset + region->from_span());
    }
    at += box.Elements() * type.grid.item_size();
  }
  return {&type, part.chunk, first, end == 0 ? 0 : end - first};
}

std::pair<uint64_t, uint64_t> ChunksWanted(const ChunkGrid& grid, const ReadTarget& target) {
  if (target.shards.size() != 1 || target.rows || grid.chunk_count() < 2) return {0, UINT64_MAX};
  const Box& box = target.shards[0].box;
  const size_t height = grid.BoxOf(0).shape[0];
  const size_t across = grid.chunk_count() / DivideRoundingUp(grid.whole().shape[0], height);
  return {box.start[0] / height * across,
          DivideRoundingUp(box.start[0] + box.shape[0], height) * across};
}

bool LeavesSomeOf(const ChunkPart& part, const ReadTarget& target) {
  if (target.shards.empty()) return false;
  const ChunkGrid& grid = part.type->grid;
  const Box box = grid.BoxOf(part.chunk);
  if (target.rows) {
    const std::span<const Rows::Row> rows = target.rows->In(grid, box);
    size_t distinct = 0;
    for (size_t i = 0; i < rows.size(); ++i)
      distinct += i == 0 || rows[i].index != rows[i - 1].index ? 1 : 0;
    return distinct < std::min(box.shape[0], grid.bounds()[0] - box.start[0]);
  }
  const std::optional<Region> taken =
      OverlapWithin(grid.bounds(), box, target.shards[0].box, grid.item_size());
  return !taken || taken->bytes() < grid.BytesInside(part.chunk);
}

uint8_t* DestinationOf(const ChunkPart& part, const ReadTarget& target) {
  const ChunkGrid& grid = part.type->grid;
  if (target.cast || target.rows || !part.type->codec.IsPlain()) return nullptr;
  if (target.data != nullptr) {
    const std::optional<size_t> offset = grid.OffsetIfContiguous(part.chunk);
    return offset ? target.data + *offset : nullptr;
  }
  for (const Shard& shard : target.shards) {
    const std::optional<Region> region =
        OverlapWithin(grid.bounds(), grid.BoxOf(part.chunk), shard.box, grid.item_size());
    if (region && region->run_bytes == grid.chunk_bytes() && shard.memory->address() != nullptr) {
      return shard.memory->address() + region->to_offset;
    }
  }
  return nullptr;
}

Bytes RangeOf(const ChunkPart& part, const ReadTarget& target) {
  if (target.data == nullptr) return {};
  const ChunkGrid& grid = part.type->grid;
  const Region region = grid.RegionOf(part.chunk);
  const size_t item_size = target.ItemSizeOf(grid);
  return {target.data + region.from_offset / grid.item_size() * item_size,
          region.from_span() / grid.item_size() * item_size};
}

void Deliver(const ChunkPart& part, const uint8_t* bytes, const ReadTarget& target,
             Uploads& uploads) {
  const ArrayType& type = *part.type;
  if (target.data == nullptr && target.shards.empty()) return;
  if (target.data != nullptr && !target.cast && part.IsWhole() && type.codec.IsPlain()) {
    return type.grid.Scatter(bytes, part.chunk, target.data);
  }
  for (const Box& box : BoxesOf(part)) {
    if (type.codec.IsPlain()) {
      DeliverBox(type.grid, box, bytes, target, uploads);
    } else if (target.IsUploaded() && !target.cast) {
      DeliverBox(type.grid, box, uploads.Keep(MakePlain(type, box, bytes)), target, uploads);
    } else {
      DeliverBox(type.grid, box, MakePlain(type, box, bytes).data(), target, uploads);
    }
    bytes += box.Elements() * type.grid.item_size();
  }
}

}  // namespace tensorkeep
