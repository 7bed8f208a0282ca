#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

// Locks that Clang's -Wthread-safety can follow. `scripts/native tidy` fails where a member is used
// without the lock that guards it. Other compilers ignore the annotations.
#ifdef __clang__
#define THREAD_SAFETY(annotation) __attribute__((annotation))
#else
#define THREAD_SAFETY(annotation)
#endif
#define GUARDED_BY(lock) THREAD_SAFETY(guarded_by(lock))
#define REQUIRES(lock) THREAD_SAFETY(requires_capability(lock))

namespace tensorkeep {

class THREAD_SAFETY(capability("mutex")) Mutex : public std::mutex {};

// Holds a mutex until it is destroyed or unlocked.
class THREAD_SAFETY(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) THREAD_SAFETY(acquire_capability(mutex)) : lock_(mutex) {}
  ~MutexLock() THREAD_SAFETY(release_capability()) {}

  void Unlock() THREAD_SAFETY(release_capability()) { lock_.unlock(); }
  void Lock() THREAD_SAFETY(acquire_capability()) { lock_.lock(); }

  // Both may wake for no reason, so call them in a loop. WaitUntil is false after the deadline.
  void Wait(std::condition_variable& change) { change.wait(lock_); }
  bool WaitUntil(std::condition_variable& change, std::chrono::steady_clock::time_point deadline) {
    return change.wait_until(lock_, deadline) == std::cv_status::no_timeout;
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace tensorkeep
