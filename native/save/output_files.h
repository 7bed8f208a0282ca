#pragma once

#include <utility>
#include <vector>

#include "scheduler/arena.h"

namespace tensorkeep {

// The data files of one item. A batch gets its place in them when it is encoded, so that writes to
// one file can run side by side. On a store, each file needs a buffer, and is used only once the
// budget has had room for that. The first is used regardless, with memory of its own, since the
// room may be held by a job that waits for this one. Not thread-safe.
class OutputFiles {
 public:
  struct Place {
    uint32_t file = 0;
    uint64_t offset = 0;
  };

  // What a write needs to know of its file.
  struct File {
    MutableBytes buffer;  // The memory for File::UseBuffer. May be empty.
    uint64_t size = 0;    // The size with all batches that have a place in it so far.
    size_t writes = 0;    // The writes in flight.
  };

  // Fewer than `files` if their buffers would take more than a quarter of the budget. The buffers
  // have at least `buffer_bytes`, and more if the item's `bytes` and the budget are large.
  OutputFiles(size_t files, size_t buffer_bytes, size_t budget, uint64_t bytes = 0);

  uint32_t file_count() const { return file_count_; }

  // Takes the buffers that are missing, as far as there is room.
  void Borrow(Arena& arena);
  // Call once no file will be written to or closed any more.
  void GiveBack(Arena& arena);

  // The end of the smallest file.
  Place Append(size_t size);
  File& FileOf(Place place) { return files_[place.file]; }

 private:
  const size_t buffer_bytes_;
  const uint32_t file_count_;
  std::vector<File> files_;  // The files that can be used.
};

// OutputRooms lends staging memory to encoders, which learn only afterwards how much they have
// needed. Each goes on where an earlier one stopped, so that the results lie close together, and
// take about their own size of the system's memory. Not thread-safe.
class OutputRooms {
 public:
  // At least `size` bytes. New room is for about `wanted`. Empty if the arena is full.
  MutableBytes Take(Arena& arena, size_t size, size_t wanted) {
    while (!rests_.empty()) {
      MutableBytes rest = rests_.back();
      rests_.pop_back();
      if (rest.size() >= size) return rest;
      arena.Give(rest);
    }
    return arena.TryTake(size, wanted).value_or(MutableBytes());
  }

  // Returns the first `used` bytes of a room, which are the caller's to give back to the arena.
  MutableBytes Keep(MutableBytes room, size_t used) {
    if (used < room.size()) rests_.push_back(room.subspan(used));
    return room.first(used);
  }

  void GiveBack(Arena& arena) {
    for (MutableBytes& rest : std::exchange(rests_, {})) arena.Give(rest);
  }

 private:
  std::vector<MutableBytes> rests_;
};

}  // namespace tensorkeep
