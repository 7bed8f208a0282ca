#pragma once

#include <deque>

#include "codec/crc32.h"
#include "format/reader.h"
#include "scheduler/job.h"

namespace tensorkeep {

// A CompareJob finds the chunks that two checkpoints have in common, and decodes none. Chunks that
// lie in one place of one file are not even read. Others are in common if their stored bytes are
// equal and match their checksum. A chunk that cannot be read is not in common, so that the read
// which follows reports it.
class CompareJob : public Job {
 public:
  using Checkpoints = std::array<std::shared_ptr<const OpenCheckpoint>, 2>;

  // `arrays` has pairs of numbers: an array of each checkpoint, which are of the same type.
  CompareJob(Checkpoints checkpoints, std::span<const uint32_t> arrays);

  // For each pair, the numbers of the chunks that may differ. Valid once the job is done.
  std::vector<std::vector<size_t>> Differing() const;

 private:
  // A Range is some of the stored bytes of a chunk, on both sides.
  struct Range {
    std::array<const StoredChunk*, 2> chunks;
    size_t pair;
    uint64_t first;
    uint64_t size;
    Crc32Check* check = nullptr;
    bool is_equal = false;
  };
  class Window;

  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock);
  bool Finished() const override REQUIRES(engine_lock) {
    return failed() || (planned_ && next_range_ == ranges_.size());
  }

  void Plan();
  void AddChunk(size_t pair, const StoredChunk& a, const StoredChunk& b);
  bool IsOneFile(uint32_t a, uint32_t b);
  void Compare(std::span<Range> ranges, MutableBytes memory) const;
  bool IsEqual(std::span<const Range> ahead, Window& a, Window& b) const;

  const Checkpoints checkpoints_;
  const std::vector<uint32_t> arrays_;
  const size_t window_bytes_;
  // The first task fills these. Each later one touches only its own ranges.
  std::vector<Range> ranges_;
  std::deque<Crc32Check> checks_;
  std::vector<std::vector<size_t>> differing_;  // The chunks that the index alone rules out.
  std::map<std::pair<uint32_t, uint32_t>, bool> is_one_file_;

  bool planning_ GUARDED_BY(engine_lock) = false;
  bool planned_ GUARDED_BY(engine_lock) = false;
  size_t next_range_ GUARDED_BY(engine_lock) = 0;
};

}  // namespace tensorkeep
