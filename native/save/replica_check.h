#pragma once

#include <map>
#include <vector>

#include "base/mutex.h"
#include "save/save_plan.h"

namespace tensorkeep {

// A ReplicaDigest is a checksum of what one replica holds of its shard.
struct ReplicaDigest {
  uint32_t array = 0;
  uint32_t slot = 0;
  uint64_t sum = 0;
};

// A ReplicaCheck finds replicas that differ, of which a save would splice the slices. Thread-safe.
class ReplicaCheck {
 public:
  // `device_names` go by the numbers that the placements give this process's devices.
  ReplicaCheck(const SavePlan& plan, std::map<size_t, std::string> device_names)
      : plan_(plan), device_names_(std::move(device_names)) {}

  // Both functions add the compared parts of a chunk's slices: from the chunk, or from its only
  // slice's shard.
  void AddStaged(const SavePlan::Chunk& chunk, const uint8_t* staged);
  void AddInShard(const SavePlan::Chunk& chunk, const uint8_t* shard);

  // The digests of this process's replicas, once all chunks have been added.
  std::vector<ReplicaDigest> Digests();

  // Throws kMismatch if one differs from an earlier digest of its shard, in this call or before.
  void Compare(std::span<const ReplicaDigest> digests);

 private:
  void Add(const SavePlan::Chunk& chunk, const uint8_t* bytes, bool is_shard);
  std::string NameOf(const Placement::Slot& slot) const;

  const SavePlan& plan_;
  const std::map<size_t, std::string> device_names_;
  Mutex mutex_;
  std::map<std::pair<uint32_t, uint32_t>, uint64_t> sums_ GUARDED_BY(mutex_);  // By array and slot.
  // The first digest of each shard, by its array and its start.
  std::map<std::pair<uint32_t, std::vector<size_t>>, ReplicaDigest> first_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
