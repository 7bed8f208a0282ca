#pragma once

#include <string>

#include "base/bytes.h"
#include "save/save_plan.h"

// Measures what the machine can do with no checkpointing in the way, for the benchmark to compare
// with. Times are in milliseconds.
namespace tensorkeep::probe {

// memcpy of all `sources` into `to`, in equal shares on `threads` threads.
double TimeMemcpy(std::span<const Bytes> sources, MutableBytes to, size_t threads);

// Writing and syncing `size` random bytes as `files` files of `directory`, a thread for each.
double TimeDurableWrite(const std::string& directory, size_t size, size_t files);

// Reading those files back, from the disk, into one small buffer per thread.
double TimeColdRead(const std::string& directory);

// One thread takes each chunk from memory into a reused buffer, and from there back to memory, with
// its checksum both ways.
struct CodecTimes {
  double encode_ms = 0;
  double decode_ms = 0;
  size_t stored_bytes = 0;
};
CodecTimes TimeCodec(Bytes elements, size_t width);

// A primary merges made-up rank indexes for the plan, and writes the metadata. No tensor data
// exists. The ranks must count from 0, and the plan's own must be the last and have no chunks.
double TimeMerge(const std::shared_ptr<const SavePlan>& plan, const std::string& directory);

// Takes `size` bytes from the system, touches them and gives them back. A hypervisor may reclaim
// memory that has been free for a while, and the next to touch it then waits many times longer
// than a page fault takes. This makes sure that is not the next measurement.
void WarmFreeMemory(size_t size);

// Applies to a file, or to everything in a directory. False where the system has no way to.
bool DropFromPageCache(const std::string& path);

}  // namespace tensorkeep::probe
