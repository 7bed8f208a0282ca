#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "device/device.h"

namespace tensorkeep {

// The threads of a device, which are started when there is work for them. Thread-safe.
class WorkQueue {
 public:
  WorkQueue(const char* thread_name, size_t most_threads)
      : thread_name_(thread_name), most_threads_(most_threads) {}

  // Waits for the queue.
  ~WorkQueue();

  // Applies to what is started from now on. `cores` is empty for any, or not given to leave the
  // threads where they are.
  void Configure(size_t most_threads, std::optional<std::vector<size_t>> cores);

  // As Device::Enqueue.
  void Add(std::function<void()> work, Fence fence);

 private:
  void Work();

  const char* const thread_name_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable wake_;
  size_t most_threads_;
  std::optional<std::vector<size_t>> cores_;
  std::deque<std::pair<std::function<void()>, Fence>> queue_;
  std::vector<std::thread> threads_;
  size_t busy_ = 0;
  bool stopping_ = false;
};

}  // namespace tensorkeep
