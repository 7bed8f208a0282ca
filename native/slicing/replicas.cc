#include "slicing/replicas.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace tensorkeep {
namespace {

std::span<const uint32_t> Candidates(const Slice& slice, const ReplicaPolicy& policy) {
  const std::span<const uint32_t> replicas = slice.placement->shards()[slice.shard];
  const size_t count = std::min(replicas.size(), policy.most_replicas);
  if (policy.parallel && count > 1 && slice.shard_bytes / count >= policy.least_bytes_per_slice) {
    return replicas.first(count);
  }
  return replicas.subspan(std::min(policy.replica, replicas.size() - 1), 1);
}

}  // namespace

Placement::Placement(std::vector<Slot> slots) : slots_(std::move(slots)) {
  std::map<std::vector<size_t>, size_t> shard_at;
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    const Box& box = slots_[slot].box;
    if (box.Elements() == 0) continue;
    const auto [known, is_new] = shard_at.try_emplace(box.start, shards_.size());
    if (is_new) shards_.emplace_back();
    shards_[known->second].push_back(slot);
    if (box != slots_[shards_[known->second][0]].box) {
      throw Error(Code::kInvalidArgument, "the replicas of a shard differ in shape");
    }
  }
}

void AppendSlices(const Placement& placement, const ChunkGrid& grid, size_t chunk,
                  std::vector<Slice>& slices) {
  const Box chunk_box = grid.BoxOf(chunk);
  size_t covered = 0;
  for (uint32_t shard = 0; shard < placement.shards().size(); ++shard) {
    const uint32_t slot = placement.shards()[shard][0];
    const Box& box = placement.slots()[slot].box;
    if (std::optional<Region> region = Overlap(box, chunk_box, grid.item_size())) {
      covered += region->bytes();
      slices.push_back(
          {&placement, shard, slot, box.Elements() * grid.item_size(), std::move(*region)});
    }
  }
  if (covered != grid.BytesInside(chunk)) {
    throw Error(Code::kInvalidArgument, "the shards of an array leave a gap or overlap");
  }
}

void DealSlices(std::span<Slice> slices, const ReplicaPolicy& policy) {
  // Those with least choice go first, and of them the largest, each to whoever has least so far.
  std::vector<Slice*> order;
  for (Slice& slice : slices) order.push_back(&slice);
  std::ranges::stable_sort(order, {}, [&](const Slice* slice) {
    return std::pair(Candidates(*slice, policy).size(), SIZE_MAX - slice->region.bytes());
  });
  std::map<size_t, size_t> load;
  for (Slice* slice : order) {
    slice->slot = std::ranges::min(Candidates(*slice, policy), {}, [&](uint32_t slot) {
      return load[slice->placement->slots()[slot].device];
    });
    load[slice->device()] += slice->region.bytes();
  }
}

}  // namespace tensorkeep
