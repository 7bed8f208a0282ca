#pragma once

#include <deque>
#include <vector>

#include "scheduler/arena.h"

namespace tensorkeep {

// The data files of one item, each of which takes one write at a time. On a store, each also needs
// a buffer, and is used only once the budget has had room for that. The first is used regardless,
// with memory of its own, since the room may be held by a job that waits for this one.
// Not thread-safe.
class OutputFiles {
 public:
  struct Output {
    uint32_t file = 0;
    MutableBytes buffer;  // For File::UseBuffer. May be empty.
  };

  // Fewer than `files` if their buffers would take more than a quarter of the budget.
  OutputFiles(size_t files, size_t buffer_bytes, size_t budget);

  uint32_t file_count() const { return file_count_; }

  // Takes the buffers that are missing, as far as there is room.
  void Borrow(Arena& arena);
  // Once no file will be written to or closed any more.
  void GiveBack(Arena& arena);

  bool HasIdle() const { return !idle_.empty() || opened_ == 0; }
  Output Take();
  void Put(Output output) { idle_.push_back(output); }

 private:
  const size_t buffer_bytes_;
  const uint32_t file_count_;
  uint32_t opened_ = 0;
  std::deque<Output> idle_;
  std::vector<MutableBytes> borrowed_;
};

}  // namespace tensorkeep
