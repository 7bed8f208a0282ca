#pragma once

#include <condition_variable>
#include <functional>

#include "base/mutex.h"
#include "storage/source.h"
#include "system/pages.h"

namespace tensorkeep {

// What the assembled files of one export share.
struct Assembly {
  // Runs a write on an I/O thread. It must not wait for other work, which may be waiting for it.
  std::function<void(std::function<void()>)> start_write;
  size_t most_bytes = 0;  // The limit for blocks in memory.

  Mutex mutex;  // Guards the files too.
  std::condition_variable written;
  size_t taken_bytes = 0;
  std::vector<Pages> idle;
  size_t writing = 0;
};

// Takes writes of any size and order for a new `file` of `size` bytes that starts with `header`,
// and was created with Caching::kDirect. It collects them in aligned blocks, and has each block
// written as it becomes whole, several at a time, as a save's batches are. Once the writes are too
// scattered for its memory, or anything is read back, the rest goes through the page cache.
std::shared_ptr<File> Assemble(std::unique_ptr<File> file, uint64_t size, Bytes header,
                               std::shared_ptr<Assembly> assembly);

}  // namespace tensorkeep
