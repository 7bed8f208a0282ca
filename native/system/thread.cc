#include "system/thread.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/error.h"
#include "system/abort_scope.h"

namespace tensorkeep {

std::thread StartThread(ThreadOptions options, std::function<void()> body) {
  try {
    return std::thread([options = std::move(options), body = std::move(body)] {
      ApplyToThisThread(options);
      body();
    });
  } catch (const std::system_error& error) {
    throw Error(Code::kLimit,
                Concat("cannot start a thread (", error.what(), "); configure fewer threads"));
  }
}

void ParallelFor(size_t count, size_t threads, const std::function<void(size_t)>& work,
                 const std::vector<size_t>& cores) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;  // Written by the thread that sets `failed`.
  const auto drain = [&, aborted = AbortScope::Current()] {
    const AbortScope scope(aborted);
    try {
      for (size_t i = next++; i < count && !failed; i = next++) work(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const size_t wanted = std::min(count, std::max<size_t>(threads, 1));
  bool caller_works = cores.empty();
  std::vector<std::thread> others;
  others.reserve(wanted);
  try {
    for (size_t i = caller_works ? 1 : 0; i < wanted; ++i)
      others.push_back(cores.empty() ? std::thread(drain)
                                     : StartThread({"tensorkeep", cores}, drain));
  } catch (const std::exception&) {
    caller_works = true;
  }
  if (caller_works) drain();
  for (std::thread& other : others) other.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorkeep
