#pragma once

#include "device/device_copies.h"

namespace tensorkeep {

// The copies that take one extent's chunks into the targets' shards. Those by DMA are only
// collected, so that no compute thread waits for a GPU, and all replicas get a chunk at once.
class Uploads {
 public:
  // If `to` copies by DMA, `from` must stay as it is until the fence. Otherwise this copies at
  // once.
  void Add(const uint8_t* from, const Region& region, Memory& to);

  // Keeps bytes that had to be converted, and so are not in the extent's memory, until the fence.
  // Call it before the Add that uses them. It waits for the earlier copies if it holds too much.
  const uint8_t* Keep(std::vector<uint8_t> bytes);

  // Leaves it empty. If it throws, it has started nothing.
  void Start(const Fence& fence);

 private:
  DeviceCopies copies_;
  std::vector<std::vector<uint8_t>> kept_;
  size_t kept_bytes_ = 0;
};

}  // namespace tensorkeep
