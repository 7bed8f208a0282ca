#include "system/thread.h"

#include "base/error.h"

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

}  // namespace tensorkeep
