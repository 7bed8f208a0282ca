#include "device/work_queue.h"

#include "system/thread.h"

namespace tensorkeep {

WorkQueue::~WorkQueue() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads_) thread.join();
}

void WorkQueue::Configure(size_t most_threads, std::optional<std::vector<size_t>> cores) {
  const std::lock_guard lock(mutex_);
  most_threads_ = most_threads;
  cores_ = std::move(cores);
}

void WorkQueue::Add(std::function<void()> work, Fence fence) {
  const std::lock_guard lock(mutex_);
  if (threads_.size() < most_threads_ && threads_.size() <= busy_ + queue_.size()) {
    threads_.reserve(most_threads_);
    threads_.push_back(
        StartThread({thread_name_, {}, /*yields_to_waker=*/true}, [this] { Work(); }));
  }
  queue_.emplace_back(std::move(work), std::move(fence));
  wake_.notify_one();
}

void WorkQueue::Work() {
  std::optional<std::vector<size_t>> cores;
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [&] { return stopping_ || (!queue_.empty() && busy_ < most_threads_); });
    if (queue_.empty()) return;
    if (cores_ && cores != cores_) KeepThisThreadOn(cores.emplace(*cores_));
    {
      auto item = std::move(queue_.front());
      queue_.pop_front();
      ++busy_;
      lock.unlock();
      std::optional<Error> error;
      try {
        item.first();
      } catch (...) {
        error = CurrentError();
      }
      item.first = nullptr;  // What it holds is free by the time anyone hears of the fence.
      item.second(std::move(error));
    }
    lock.lock();
    --busy_;
  }
}

}  // namespace tensorkeep
