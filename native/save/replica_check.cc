#include "save/replica_check.h"

#include "base/error.h"
#include "codec/crc32c.h"

namespace tensorkeep {

void ReplicaCheck::AddStaged(const SavePlan::Chunk& chunk, const uint8_t* staged) {
  Add(chunk, staged, false);
}

void ReplicaCheck::AddInShard(const SavePlan::Chunk& chunk, const uint8_t* shard) {
  Add(chunk, shard, true);
}

void ReplicaCheck::Add(const SavePlan::Chunk& chunk, const uint8_t* bytes, bool is_shard) {
  for (const Slice& slice : plan_.SlicesOf(chunk)) {
    const std::optional<Region> region = plan_.ComparedOf(chunk, slice);
    if (!region) continue;
    uint32_t checksum = 0;
    region->ForEachRun([&](size_t in_shard, size_t in_chunk) {
      checksum = Crc32c({bytes + (is_shard ? in_shard : in_chunk), region->run_bytes}, checksum);
    });
    // A sum, so that the chunks can come in any order.
    const MutexLock lock(mutex_);
    sums_[{chunk.array, slice.slot}] += checksum * (0x9e3779b97f4a7c15 * (2 * chunk.index + 1));
  }
}

std::vector<ReplicaDigest> ReplicaCheck::Digests() {
  const MutexLock lock(mutex_);
  std::vector<ReplicaDigest> digests;
  digests.reserve(sums_.size());
  for (const auto& [key, sum] : sums_) digests.push_back({key.first, key.second, sum});
  return digests;
}

void ReplicaCheck::Compare(std::span<const ReplicaDigest> digests) {
  const MutexLock lock(mutex_);
  for (const ReplicaDigest& digest : digests) {
    const Placement* const placement =
        digest.array < plan_.arrays().size() ? plan_.PlacementOf(digest.array) : nullptr;
    if (placement == nullptr || digest.slot >= placement->slots().size())
      throw Corrupt("it is for another tree");
    const std::vector<Placement::Slot>& slots = placement->slots();
    const ReplicaDigest& first =
        first_.try_emplace({digest.array, slots[digest.slot].box.start}, digest).first->second;
    if (first.sum == digest.sum) continue;
    throw Error(
        Code::kMismatch,
        Concat("the replicas of ", plan_.PathOf(digest.array), " on ", NameOf(slots[first.slot]),
               " and ", NameOf(slots[digest.slot]), " differ",
               plan_.only_compares() ? "" : "; to save one of them, pass replicaParallel: false"));
  }
}

std::string ReplicaCheck::NameOf(const Placement::Slot& slot) const {
  const auto found = device_names_.find(slot.device);
  if (found == device_names_.end())
    return slot.rank == kEveryRank ? Concat("device ", slot.device) : Concat("rank ", slot.rank);
  return slot.rank == kEveryRank ? found->second : Concat(found->second, " of rank ", slot.rank);
}

}  // namespace tensorkeep
