#pragma once

#include <atomic>
#include <utility>

namespace tensorkeep {

// An AbortScope tells the blocking calls of this thread which work they serve, so that they can
// stop waiting once that has been aborted. The threads of ParallelFor inherit it.
class AbortScope {
 public:
  using Flag = std::atomic<bool>;

  // `aborted` outlives the scope. Null stands for work that cannot be aborted.
  explicit AbortScope(const Flag* aborted) : outer_(std::exchange(current_, aborted)) {}
  ~AbortScope() { current_ = outer_; }
  AbortScope(const AbortScope&) = delete;
  AbortScope& operator=(const AbortScope&) = delete;

  static const Flag* Current() { return current_; }

 private:
  static inline thread_local const Flag* current_ = nullptr;
  const Flag* const outer_;
};

}  // namespace tensorkeep
