#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "base/mutex.h"
#include "device/device.h"

namespace tensorkeep {

// The threads of a device, which are started when there is work for them. Thread-safe.
class WorkQueue {
 public:
  WorkQueue(const char* thread_name, size_t max_threads)
      : thread_name_(thread_name), max_threads_(max_threads) {}

  // Waits for the queue.
  ~WorkQueue();

  // Applies to what is started from now on. `cores` is empty for any, or not given to leave the
  // threads where they are.
  void Configure(size_t max_threads, std::optional<std::vector<size_t>> cores);

  // Starts all threads now, so that Add may be called by one whose priority they must not inherit.
  void StartThreads();

  // As Device::Enqueue.
  void Add(std::function<void()> work, Fence fence);

 private:
  void AddThread() REQUIRES(mutex_);
  void Work();

  const char* const thread_name_;
  Mutex mutex_;
  std::condition_variable wake_;
  size_t max_threads_ GUARDED_BY(mutex_);
  std::optional<std::vector<size_t>> cores_ GUARDED_BY(mutex_);
  std::deque<std::pair<std::function<void()>, Fence>> queue_ GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ GUARDED_BY(mutex_);
  size_t busy_ GUARDED_BY(mutex_) = 0;
  bool stopping_ GUARDED_BY(mutex_) = false;
};

}  // namespace tensorkeep
