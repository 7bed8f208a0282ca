#pragma once

#include <vector>

#include "base/bytes.h"
#include "base/mutex.h"
#include "device/cuda/context.h"

namespace tensorkeep::cuda {

// Pages of the host that every GPU can copy to and from by DMA. They are registered with the driver
// block by block, as they are first used, since the engine reserves far more than it touches.
// Destroy it before the pages are unmapped, with no copy under way. Thread-safe.
class LockedPages {
 public:
  static constexpr size_t kBlock = 16 * kMiB;

  // Those of the offer that `address` lies in, if any. See OfferPages.
  static std::shared_ptr<LockedPages> At(const std::shared_ptr<const Context>& context,
                                         const uint8_t* address);

  LockedPages(std::shared_ptr<const Context> context, MutableBytes pages);
  ~LockedPages();

  // Locks the block of `address`, and returns how much is left of that: one copy must not reach
  // into a second registration. 0 if the driver refuses, which it is asked only once.
  size_t LockFrom(const uint8_t* address);

  // Locks the blocks of a range that begins with one. False if the driver refuses any.
  bool Lock(MutableBytes range);

 private:
  enum class Block : uint8_t { kUntried, kLocked, kRefused };

  const std::shared_ptr<const Context> context_;
  const MutableBytes pages_;
  Mutex mutex_;
  std::vector<Block> blocks_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep::cuda
