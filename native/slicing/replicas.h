#pragma once

#include <map>
#include <vector>

#include "slicing/chunk_grid.h"

// Replica-parallel slicing: which device copies which part of a sharded tree.
namespace tensorkeep {

// Stands for the process of a device that each process of a cluster has one of its own of.
inline constexpr size_t kEveryRank = SIZE_MAX;

// How one array lies on the devices of a mesh.
class Placement {
 public:
  struct Slot {
    Box box;
    size_t device;  // Numbered from 0, the same way for the whole tree.
    size_t rank = kEveryRank;
  };

  // The boxes lie on a grid. Slots with equal ones are replicas of one shard, numbered in the order
  // given.
  explicit Placement(std::vector<Slot> slots);

  const std::vector<Slot>& slots() const { return slots_; }

  // The slots of each distinct shard that is not empty.
  const std::vector<std::vector<uint32_t>>& shards() const { return shards_; }

  // The shards that may overlap a box, found without looking at the others.
  std::vector<uint32_t> ShardsNear(const Box& box) const;

 private:
  std::map<std::vector<size_t>, uint32_t> shard_at_;  // By its start.
  std::vector<std::vector<size_t>> starts_;           // Along each axis, in order.
  std::vector<Slot> slots_;
  std::vector<std::vector<uint32_t>> shards_;
};

struct ReplicaPolicy {
  bool parallel = true;
  // The replica that copies a shard that is not split. The last, if there are fewer.
  size_t replica = 0;
  size_t least_bytes_per_slice = 0;  // A shard is not shared out in smaller parts than this.
  size_t most_replicas = SIZE_MAX;
};

// The part of one chunk that lies in one shard: usually all of it.
struct Slice {
  const Placement* placement;
  uint32_t shard;  // In placement->shards().
  uint32_t slot;   // The replica that copies it.
  size_t shard_bytes;
  Region region;  // From the shard to the chunk.

  size_t device() const { return placement->slots()[slot].device; }
  size_t rank() const { return placement->slots()[slot].rank; }
};

// Appends the slices of a chunk, not yet dealt. Throws unless they cover it exactly.
void AppendSlices(const Placement& placement, const ChunkGrid& grid, size_t chunk,
                  std::vector<Slice>& slices);

// Gives each slice to one of its replicas, so that all devices copy about the same number of bytes.
// That needs no dimension to divide evenly, and balances many small arrays as well as one large.
void DealSlices(std::span<Slice> slices, const ReplicaPolicy& policy);

}  // namespace tensorkeep
