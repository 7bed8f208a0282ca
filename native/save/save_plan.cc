#include "save/save_plan.h"

#include <algorithm>
#include <queue>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "format/layout.h"
#include "format/ocdbt.h"

namespace tensorkeep {
namespace {

// Refuses what the reader would refuse, before anything is written.
void CheckIndexSize(std::span<const NamedArray> arrays, std::span<const ArrayType> types) {
  size_t keys = 0;
  size_t name_bytes = 0;
  size_t index_bytes = 0;
  const auto count = [&](const std::string& name, const ArrayType& type) {
    const size_t own_keys = 1 + type.grid.chunk_count();
    keys += own_keys;
    if (keys > ocdbt::kMaxKeys) {
      throw Error(Code::kLimit, Concat("it has over ", ocdbt::kMaxKeys, " arrays and chunks"));
    }
    name_bytes += name.size();
    index_bytes += type.document.size() + own_keys * 2 * (name.size() + 32);
  };
  for (const NamedArray& array : arrays) {
    count(array.name, *array.type);
    for (const std::string& alias : array.aliases) count(alias, *array.type);
  }
  size_t document_bytes = 0;
  for (const ArrayType& type : types) document_bytes += type.document.size();
  if (std::max(name_bytes, document_bytes) > kMaxTreeFileBytes ||
      index_bytes > ocdbt::kMaxSpeltOutBytes / 4 * 3) {
    throw Error(Code::kLimit, "its paths and shapes are too many or too long for one index");
  }
}

}  // namespace

SavePlan::SavePlan(Spec spec) : spec_(std::move(spec)) {
  spec_.sources.resize(spec_.types.size());
  arrays_.reserve(spec_.names.size());
  for (size_t i = 0; i < spec_.type_of.size(); ++i) {
    const ArrayType& type = spec_.types.at(spec_.type_of.at(i));
    arrays_.push_back({std::move(spec_.names.at(i)), &type});

    const size_t most = SourceOf(i).conversion ? kMaxCastChunkBytes : kMaxChunkBytes;
    if (std::max(type.grid.chunk_bytes(), SourceGridOf(i).chunk_bytes()) > most) {
      throw Error(Code::kLimit, "a chunk is too large");
    }
    bytes_ += SourceGridOf(i).array_bytes();
  }
  for (size_t i = arrays_.size(); const uint32_t array : spec_.alias_of) {
    arrays_.at(array).aliases.push_back(std::move(spec_.names.at(i++)));
  }
  spec_.names = std::vector<std::string>();
  CheckIndexSize(arrays_, spec_.types);
  CutIntoChunks();
  DealSlices(slices_, spec_.replicas);
  for (const Slice& slice : slices_) bytes_by_device_[slice.device()] += slice.region.bytes();
  std::vector<std::pair<Chunk, Slice>> comparisons = Comparisons();
  if (spec_.ranks.size() > 1) DealAmongRanks();
  if (spec_.only_compares) {
    for (Chunk& chunk : chunks_) chunk.role = ChunkRole::kCheck;
  }
  for (auto& [chunk, slice] : comparisons) {
    chunk.first_slice = static_cast<uint32_t>(slices_.size());
    chunks_.push_back(chunk);
    slices_.push_back(std::move(slice));
  }
  GroupIntoBatches();
}

size_t SavePlan::EncodedBound() const {
  size_t bytes = 0;
  for (const Batch& batch : batches_) bytes += batch.encoded_bytes;
  return bytes;
}

std::string SavePlan::PathOf(uint32_t array) const {
  return (tree() ? tree()->PathOf(array) : std::nullopt).value_or(arrays_[array].name);
}

const Placement* SavePlan::PlacementOf(uint32_t array) const {
  const auto found = spec_.placements.find(spec_.type_of[array]);
  return found == spec_.placements.end() ? nullptr : &found->second;
}

bool SavePlan::IsCommon(uint32_t array) const {
  const Placement* placement = PlacementOf(array);
  return spec_.ranks.size() > 1 &&
         (placement == nullptr || placement->slots()[0].rank == kEveryRank);
}

const ChunkGrid& SavePlan::SourceGridOf(uint32_t array) const {
  const std::optional<Source::Conversion>& conversion = SourceOf(array).conversion;
  return conversion ? conversion->grid : arrays_[array].type->grid;
}

void SavePlan::ClearGapsAfterCast(const Chunk& chunk, MutableBytes cast) const {
  const Source::Conversion& conversion = *SourceOf(chunk.array).conversion;
  std::vector<Region> filled;
  for (const Slice& slice : SlicesOf(chunk)) filled.push_back(slice.region);
  if (filled.empty()) filled.push_back(conversion.grid.RegionOf(chunk.index));
  const auto scaled = [&](size_t bytes) {
    return bytes / conversion.cast.from_size() * conversion.cast.to_size();
  };
  std::vector<uint8_t> cleared(cast.size());
  for (const Region& region : filled) {
    region.ForEachRun([&](size_t /*from*/, size_t to) {
      std::copy_n(&cast[scaled(to)], scaled(region.run_bytes), &cleared[scaled(to)]);
    });
  }
  std::ranges::copy(cleared, cast.begin());
}

size_t SavePlan::BytesInSlices(const Chunk& chunk) const {
  size_t bytes = 0;
  for (const Slice& slice : SlicesOf(chunk)) bytes += slice.region.bytes();
  return bytes;
}

void SavePlan::CutIntoChunks() {
  // Arrays of one type are cut alike, so only the first is worked out.
  std::map<uint32_t, size_t> first_chunk_of_type;
  for (uint32_t array = 0; array < arrays_.size(); ++array) {
    const ChunkGrid& grid = SourceGridOf(array);
    const Placement* placement = PlacementOf(array);
    const auto [model, is_first] =
        first_chunk_of_type.try_emplace(spec_.type_of[array], chunks_.size());
    for (uint64_t index = 0; index < grid.chunk_count(); ++index) {
      const auto first = static_cast<uint32_t>(slices_.size());
      if (is_first) {
        if (placement != nullptr) AppendSlices(*placement, grid, index, slices_);
      } else {
        const Chunk& twin = chunks_[model->second + index];
        for (uint32_t i = 0; i < twin.slice_count; ++i)
          slices_.push_back(slices_[twin.first_slice + i]);
      }
      chunks_.push_back({array, 0, index, first, static_cast<uint32_t>(slices_.size() - first)});
    }
  }
}

std::optional<Region> SavePlan::ComparedOf(const Chunk& chunk, const Slice& slice) const {
  const size_t most = SourceOf(chunk.array).compared_bytes;
  if (most == 0 || slice.placement->shards()[slice.shard].size() == 1) return std::nullopt;
  const Region& all = slice.region;
  if (all.bytes() <= most) return all;
  return Region{all.from_offset, all.to_offset, std::min(all.run_bytes, most)};
}

// A chunk for each slice in each of this process's replicas but the one that copies it.
std::vector<std::pair<SavePlan::Chunk, Slice>> SavePlan::Comparisons() const {
  std::vector<std::pair<Chunk, Slice>> comparisons;
  for (const Chunk& chunk : chunks_) {
    for (const Slice& copied : SlicesOf(chunk)) {
      const std::optional<Region> region = ComparedOf(chunk, copied);
      if (!region) continue;
      Slice slice{copied.placement, copied.shard, 0, copied.shard_bytes, *region};
      // It is staged densely.
      size_t stride = slice.region.run_bytes;
      for (Region::Axis& axis : slice.region.axes)
        axis.to_stride = std::exchange(stride, stride * axis.count);
      slice.region.to_offset = 0;
      for (const uint32_t slot : copied.placement->shards()[copied.shard]) {
        slice.slot = slot;
        if (slot != copied.slot && (slice.rank() == spec_.rank || slice.rank() == kEveryRank))
          comparisons.emplace_back(Chunk{chunk.array, 0, chunk.index, 0, 1, ChunkRole::kCompare},
                                   slice);
      }
    }
  }
  return comparisons;
}

// Leaves only what this process has to do with. Every process comes to the same division.
void SavePlan::DealAmongRanks() {
  std::map<size_t, size_t> loads;
  for (const size_t rank : spec_.ranks) loads[rank] = 0;
  std::vector<Chunk> common;
  std::vector<Chunk> chunks;
  std::vector<Slice> slices;
  const auto keep = [&](Chunk chunk) {
    const size_t first = slices.size();
    for (const Slice& slice : SlicesOf(chunk)) {
      if (slice.rank() == spec_.rank || slice.rank() == kEveryRank) slices.push_back(slice);
    }
    if (slices.size() - first < chunk.slice_count) chunk.role = ChunkRole::kSendPart;
    if (slices.size() == first && chunk.slice_count > 0) return;
    chunk.first_slice = static_cast<uint32_t>(first);
    chunk.slice_count = static_cast<uint32_t>(slices.size() - first);
    chunks.push_back(chunk);
  };
  for (const Chunk& chunk : chunks_) {
    if (chunk.slice_count == 0 || SlicesOf(chunk)[0].rank() == kEveryRank) {
      common.push_back(chunk);
      continue;
    }
    for (const Slice& slice : SlicesOf(chunk)) loads.at(slice.rank()) += slice.region.bytes();
    keep(chunk);
  }

  // The largest first, each to whoever has least so far.
  const auto size_of = [&](const Chunk& chunk) { return TypeOf(chunk).grid.chunk_bytes(); };
  std::ranges::stable_sort(common, std::greater(), size_of);
  using Load = std::pair<size_t, size_t>;  // And its rank.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> least;
  for (const auto& [rank, load] : loads) least.emplace(load, rank);
  for (Chunk chunk : common) {
    const auto [load, rank] = least.top();
    least.pop();
    least.emplace(load + size_of(chunk), rank);
    if (rank != spec_.rank) chunk.role = ChunkRole::kCheck;
    keep(chunk);
  }
  chunks_ = std::move(chunks);
  slices_ = std::move(slices);
}

void SavePlan::GroupIntoBatches() {
  constexpr size_t kHost = SIZE_MAX;
  const auto group_of = [&](const Chunk& chunk) {
    const Access access = SourceOf(chunk.array).access;
    const size_t owner = access != Access::kCopy || chunk.slice_count == 0
                             ? kHost
                             : slices_[chunk.first_slice].device();
    return std::tuple(chunk.role, access, owner);
  };
  if (!std::ranges::is_sorted(chunks_, {}, group_of))
    std::ranges::stable_sort(chunks_, {}, group_of);

  // Large batches make large writes, but a small state must still spread over the threads.
  const size_t own_bytes = bytes_ / spec_.ranks.size();
  const size_t limit = std::clamp(own_bytes / (spec_.threads * 16), 256 * kKiB, kMaxChunkBytes);
  std::vector<std::pair<size_t, Batch>> numbered;  // From 0 for each group.
  for (size_t i = 0; i < chunks_.size(); ++i) {
    Chunk& chunk = chunks_[i];
    const ChunkGrid& grid = SourceGridOf(chunk.array);
    const size_t stored = TypeOf(chunk).grid.chunk_bytes();
    const bool is_compared = chunk.role == ChunkRole::kCompare;
    // Whole cache lines.
    const size_t staged = RoundUp(is_compared ? BytesInSlices(chunk) : grid.chunk_bytes(), 64);
    const size_t encoded = is_compared ? 1 : TypeOf(chunk).codec.EncodedBound(stored);
    const bool same_group = i > 0 && group_of(chunks_[i - 1]) == group_of(chunk);
    if (!same_group || numbered.back().second.staged_bytes + staged > limit ||
        numbered.back().second.encoded_bytes + encoded > limit) {
      const auto [role, access, owner] = group_of(chunk);
      const size_t number = same_group ? numbered.back().first + 1 : 0;
      numbered.emplace_back(
          number, Batch{.first = i, .role = role, .on_devices = owner != kHost, .access = access});
    }
    Batch& batch = numbered.back().second;
    chunk.staged_at = static_cast<uint32_t>(batch.staged_bytes);
    ++batch.count;
    batch.staged_bytes += staged;
    batch.encoded_bytes += encoded;
    if (is_compared) continue;
    batch.array_bytes += grid.BytesInside(chunk.index);
    if (chunk.slice_count > 0 || !grid.OffsetIfContiguous(chunk.index)) {
      batch.scratch_bytes = std::max(batch.scratch_bytes, grid.chunk_bytes());
    }
    if (chunk.role == ChunkRole::kWrite) {
      ++written_chunks_;
      written_bytes_ += stored;
    }
  }
  // Owners take turns, so that all devices have work also when only a few batches fit at a time.
  std::ranges::stable_sort(numbered, {}, &std::pair<size_t, Batch>::first);
  for (const auto& [number, batch] : numbered) batches_.push_back(batch);
}

}  // namespace tensorkeep
