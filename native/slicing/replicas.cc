#include "slicing/replicas.h"

#include <algorithm>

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
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    const Box& box = slots_[slot].box;
    if (box.Elements() == 0) continue;
    const auto [known, is_new] = shard_at_.try_emplace(box.start, shards_.size());
    if (is_new) shards_.emplace_back();
    shards_[known->second].push_back(slot);
    if (box != slots_[shards_[known->second][0]].box) {
      throw Error(Code::kInvalidArgument, "the replicas of a shard differ in shape");
    }
  }
  for (const auto& [start, shard] : shard_at_) {
    starts_.resize(start.size());
    for (size_t axis = 0; axis < start.size(); ++axis) starts_[axis].push_back(start[axis]);
  }
  for (std::vector<size_t>& starts : starts_) {
    std::ranges::sort(starts);
    starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
  }
}

std::vector<uint32_t> Placement::ShardsNear(const Box& box) const {
  std::vector<uint32_t> found;
  std::vector<size_t> corner(starts_.size());
  const auto visit = [&](const auto& self, size_t axis) -> void {
    if (axis == starts_.size()) {
      if (const auto shard = shard_at_.find(corner); shard != shard_at_.end())
        found.push_back(shard->second);
      return;
    }
    const std::vector<size_t>& starts = starts_[axis];
    auto start = std::lower_bound(starts.begin(), starts.end(), box.start[axis]);
    if (start != starts.begin()) --start;
    for (; start != starts.end() && *start < box.start[axis] + box.shape[axis]; ++start) {
      corner[axis] = *start;
      self(self, axis + 1);
    }
  };
  visit(visit, 0);
  return found;
}

void AppendSlices(const Placement& placement, const ChunkGrid& grid, size_t chunk,
                  std::vector<Slice>& slices) {
  const Box chunk_box = grid.BoxOf(chunk);
  size_t covered = 0;
  for (const uint32_t shard : placement.ShardsNear(chunk_box)) {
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
  std::vector<size_t> load;  // By device.
  const auto load_of = [&](const Slice& slice, uint32_t slot) -> size_t& {
    const size_t device = slice.placement->slots()[slot].device;
    if (device >= load.size()) load.resize(device + 1);
    return load[device];
  };
  // Those with least choice go first, and of them the largest, each to whoever has least so far.
  std::map<std::pair<size_t, size_t>, std::vector<Slice*>> in_order;
  for (Slice& slice : slices) {
    in_order[{Candidates(slice, policy).size(), SIZE_MAX - slice.region.bytes()}].push_back(&slice);
  }
  for (const auto& [key, equals] : in_order) {
    for (Slice* slice : equals) {
      size_t least = SIZE_MAX;
      for (const uint32_t slot : Candidates(*slice, policy)) {
        if (load_of(*slice, slot) >= least) continue;
        least = load_of(*slice, slot);
        slice->slot = slot;
      }
      load_of(*slice, slice->slot) += slice->region.bytes();
    }
  }
}

}  // namespace tensorkeep
