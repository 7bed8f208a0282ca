#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "device/cuda/api.h"
#include "device/cuda/context.h"
#include "device/device.h"
#include "slicing/region.h"

namespace tensorkeep::cuda {

enum class Direction { kToHost, kToDevice };

// Rows of equal width on the host and on a device: what one call of the driver can copy.
struct Plane {
  Direction direction;
  uint8_t* host;  // Only read, on the way to the device.
  Pointer device;
  size_t width;
  size_t height = 1;
  size_t host_pitch = 0;
  size_t device_pitch = 0;

  size_t bytes() const { return width * height; }
  Plane Rows(size_t first, size_t count) const;
};

// Cuts a copy between two buffers into as few planes as its strides allow.
void ForEachPlane(const Region& region, Direction direction, uint8_t* host, Pointer device,
                  const std::function<void(const Plane&)>& visit);

// Copies that do not depend on one another, within a GPU or between it and pinned memory. A call of
// the driver takes longer than a small copy, so they go in one where the driver has such a call.
class CopyList {
 public:
  static bool HasBatchCall() { return Driver::Get().api.MemcpyBatchAsync != nullptr; }

  void Add(Pointer to, Pointer from, size_t size);
  size_t size() const { return sizes_.size(); }

  // Starts the copies on a stream from NewStream. If this throws, some may have started.
  void Start(const Context& context, StreamHandle stream);

 private:
  std::vector<Pointer> to_;
  std::vector<Pointer> from_;
  std::vector<size_t> sizes_;
};

// The stream that carries all of a device's copies, and a thread that waits for them. Whoever
// starts copies need not wait, so the GPU always has the next one. Thread-safe.
class CopyStream {
 public:
  // The context must outlive it.
  explicit CopyStream(const Context& context);

  // Waits for the fences.
  ~CopyStream();

  // The host's side should lie within one registration; otherwise the driver blocks, or refuses.
  void StartCopy(const Plane& plane);

  // Starts a copy whose host side does lie within one. A small copy may be held back to go with
  // others, at the latest before the next fence.
  void StartPinnedCopy(const Plane& plane);

  void StartZeroing(Pointer pointer, size_t size);

  // What is started from now on waits for all that `producer` has been given so far.
  void Follow(StreamHandle producer);

  // The size of all copies that were ever started.
  size_t started_bytes() const { return started_bytes_; }

  // Counts failures. Take it before starting work, and give it to After or Finish.
  size_t failures() const { return failures_; }

  // Tells `fence` on the stream's thread when all that was started so far has ended, and after the
  // fences before it. It must not wait for this stream. It hears of any failure since
  // `failures_before`, since copies that were held back together may be anyone's.
  void After(size_t failures_before, Fence fence);

  // Blocks until all that was started so far has ended.
  std::optional<Error> Finish(size_t failures_before);

 private:
  // Fences that share one wait.
  struct Group {
    std::vector<std::pair<size_t, Fence>> fences;  // Each with its `failures_before`.
    Event end;                                     // Null if the driver had none to give.
  };

  void StartHeldBack() REQUIRES(mutex_);
  void CloseGroup() REQUIRES(mutex_);
  std::optional<Error> WaitFor(const Group& group) const;
  void Watch();

  const Context& context_;
  const Stream stream_;
  std::atomic<size_t> started_bytes_ = 0;
  std::atomic<size_t> failures_ = 0;

  Mutex mutex_;
  std::condition_variable wake_;
  CopyList held_back_ GUARDED_BY(mutex_);
  std::optional<Error> last_failure_ GUARDED_BY(mutex_);
  std::vector<std::pair<size_t, Fence>> open_ GUARDED_BY(mutex_);
  size_t closed_bytes_ GUARDED_BY(mutex_) = 0;
  std::deque<Group> closed_ GUARDED_BY(mutex_);
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::thread watcher_;
};

}  // namespace tensorkeep::cuda
