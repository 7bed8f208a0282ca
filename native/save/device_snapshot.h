#pragma once

#include "device/spare_pool.h"
#include "save/save_plan.h"

namespace tensorkeep {

// For each array on devices, the memory of each slot of its placement; null in other processes'.
using ShardMemories = std::map<uint32_t, std::vector<std::shared_ptr<Memory>>>;

// A copy, in their own devices' spare memory, of those batches of a save that fit there. Only the
// slices that a device is to bring to the host are copied, so replicas share the room that it
// takes. Immutable.
class DeviceSnapshot {
 public:
  struct Request {
    std::shared_ptr<SparePool> pool;
    std::set<const Memory*> being_written;  // Batches that read these are left out.
  };

  // Where the first byte of a slice is.
  struct Place {
    const Memory* block = nullptr;
    size_t offset = 0;
  };

  DeviceSnapshot() = default;

  // Starts the copies, as Device::StartSpareCopies does.
  DeviceSnapshot(const SavePlan& plan, const ShardMemories& shards, const Request& request);

  // Its block is null for a slice that was left out. A batch has all of its slices here, or none.
  Place PlaceOf(const SavePlan::Chunk& chunk, size_t nth_slice) const {
    const size_t slice = chunk.first_slice + nth_slice;
    return slice < places_.size() ? places_[slice] : Place();
  }

 private:
  std::vector<std::shared_ptr<Memory>> blocks_;
  std::vector<Place> places_;  // By the plan's number of the slice.
};

}  // namespace tensorkeep
