#pragma once

#include "base/mutex.h"
#include "device/cuda/copy_stream.h"
#include "device/cuda/locked_pages.h"
#include "system/pages.h"

namespace tensorkeep::cuda {

// Copies between a device and any memory of the host. The engine's own buffers and pinned tensors
// are reached directly. All else goes through a small pool of pinned buffers, since the driver
// would block on it, with one thread to copy. Thread-safe.
class Copier {
 public:
  explicit Copier(std::shared_ptr<const Context> context);

  CopyStream& stream() { return stream_; }

  // The copy is complete at the stream's next fence. If this throws, parts may still be under way.
  void Start(const Region& region, Direction direction, uint8_t* host, Pointer device);

 private:
  void StartRows(const Plane& plane, LockedPages* locked);
  void StartLongRow(Plane row, LockedPages* locked);
  void StartThroughPool(const Plane& plane);

  // Blocks until one is free. It goes back when the last reference does.
  std::shared_ptr<uint8_t> TakeBuffer();

  const std::shared_ptr<const Context> context_;
  const Pages pool_;
  LockedPages locked_pool_;
  Mutex mutex_;
  std::condition_variable buffer_returned_;
  std::vector<uint8_t*> free_buffers_ GUARDED_BY(mutex_);
  CopyStream stream_;  // Last, since its fences hold buffers.
};

}  // namespace tensorkeep::cuda
