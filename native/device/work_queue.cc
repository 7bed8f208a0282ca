#include "device/work_queue.h"

#include "system/thread.h"

namespace tensorkeep {

WorkQueue::~WorkQueue() {
  MutexLock lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
  std::vector<std::thread> threads = std::move(threads_);
  lock.Unlock();
  for (std::thread& thread : threads) thread.join();
}

void WorkQueue::Configure(size_t max_threads, std::optional<std::vector<size_t>> cores) {
  const MutexLock lock(mutex_);
  max_threads_ = max_threads;
  cores_ = std::move(cores);
}

void WorkQueue::StartThreads() {
  const MutexLock lock(mutex_);
  while (threads_.size() < max_threads_) AddThread();
}

void WorkQueue::AddThread() {
  threads_.reserve(max_threads_);
  threads_.push_back(StartThread({thread_name_, {}, /*yields_to_waker=*/true}, [this] { Work(); }));
}

void WorkQueue::Add(std::function<void()> work, Fence fence) {
  const MutexLock lock(mutex_);
  if (threads_.size() < max_threads_ && threads_.size() <= busy_ + queue_.size()) AddThread();
  queue_.emplace_back(std::move(work), std::move(fence));
  wake_.notify_one();
}

void WorkQueue::Work() {
  std::optional<std::vector<size_t>> cores;
  MutexLock lock(mutex_);
  for (;;) {
    while (!stopping_ && (queue_.empty() || busy_ >= max_threads_)) lock.Wait(wake_);
    if (queue_.empty()) return;
    if (cores_ && cores != cores_) KeepThisThreadOn(cores.emplace(*cores_));
    {
      auto item = std::move(queue_.front());
      queue_.pop_front();
      ++busy_;
      lock.Unlock();
      std::optional<Error> error;
      try {
        item.first();
      } catch (...) {
        error = CurrentError();
      }
      item.first = nullptr;  // What it holds is free by the time anyone hears of the fence.
      item.second(std::move(error));
    }
    lock.Lock();
    --busy_;
  }
}

}  // namespace tensorkeep
