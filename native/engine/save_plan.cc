#include "engine/save_plan.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/layout.h"
#include "ocdbt/ocdbt.h"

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
  arrays_.reserve(spec_.names.size());
  for (size_t i = 0; i < spec_.type_of.size(); ++i) {
    const ArrayType& type = spec_.types.at(spec_.type_of.at(i));
    if (type.grid.chunk_bytes() > kMaxChunkBytes) throw Error(Code::kLimit, "a chunk is too large");
    arrays_.push_back({std::move(spec_.names.at(i)), &type});
    bytes_ += type.grid.array_bytes();
  }
  for (size_t i = arrays_.size(); const uint32_t array : spec_.alias_of) {
    arrays_.at(array).aliases.push_back(std::move(spec_.names.at(i++)));
  }
  spec_.names = std::vector<std::string>();
  CheckIndexSize(arrays_, spec_.types);
  CutIntoChunks();
  DealSlices(slices_, spec_.replicas);
  for (const Slice& slice : slices_) bytes_by_device_[slice.device()] += slice.region.bytes();
  GroupIntoBatches();
}

const Placement* SavePlan::PlacementOf(uint32_t array) const {
  const auto found = spec_.placements.find(spec_.type_of[array]);
  return found == spec_.placements.end() ? nullptr : &found->second;
}

void SavePlan::CutIntoChunks() {
  for (uint32_t array = 0; array < arrays_.size(); ++array) {
    const ChunkGrid& grid = arrays_[array].type->grid;
    const Placement* placement = PlacementOf(array);
    for (uint64_t index = 0; index < grid.chunk_count(); ++index) {
      const auto first = static_cast<uint32_t>(slices_.size());
      if (placement != nullptr) AppendSlices(*placement, grid, index, slices_);
      chunks_.push_back({array, 0, index, first, static_cast<uint32_t>(slices_.size() - first)});
    }
  }
}

void SavePlan::GroupIntoBatches() {
  constexpr size_t kHost = SIZE_MAX;
  const auto owner_of = [&](const Chunk& chunk) {
    return chunk.slice_count == 0 ? kHost : slices_[chunk.first_slice].device();
  };
  if (!slices_.empty()) std::ranges::stable_sort(chunks_, {}, owner_of);

  // Large batches make large writes, but a small state must still spread over the threads.
  const size_t limit = std::clamp(bytes_ / (spec_.threads * 16), 256 * kKiB, kMaxChunkBytes);
  std::vector<std::pair<size_t, Batch>> numbered;  // From 0 for each owner.
  for (size_t i = 0; i < chunks_.size(); ++i) {
    Chunk& chunk = chunks_[i];
    const ChunkGrid& grid = TypeOf(chunk).grid;
    const size_t staged = RoundUp(grid.chunk_bytes(), 64);  // Whole cache lines.
    const size_t encoded = TypeOf(chunk).codec.EncodedBound(grid.chunk_bytes());
    const bool same_owner = i > 0 && owner_of(chunks_[i - 1]) == owner_of(chunk);
    if (!same_owner || numbered.back().second.staged_bytes + staged > limit ||
        numbered.back().second.encoded_bytes + encoded > limit) {
      const size_t number = same_owner ? numbered.back().first + 1 : 0;
      numbered.emplace_back(number, Batch{.first = i, .on_devices = owner_of(chunk) != kHost});
    }
    Batch& batch = numbered.back().second;
    chunk.staged_at = static_cast<uint32_t>(batch.staged_bytes);
    ++batch.count;
    batch.array_bytes += grid.BytesInside(chunk.index);
    batch.staged_bytes += staged;
    batch.encoded_bytes += encoded;
    if (!grid.OffsetIfContiguous(chunk.index)) {
      batch.scratch_bytes = std::max(batch.scratch_bytes, grid.chunk_bytes());
    }
  }
  // Owners take turns, so that all devices have work also when only a few batches fit at a time.
  std::ranges::stable_sort(numbered, {}, &std::pair<size_t, Batch>::first);
  for (const auto& [number, batch] : numbered) batches_.push_back(batch);
}

}  // namespace tensorkeep
