#pragma once

#include <map>

#include "storage/source.h"

namespace tensorkeep {

// A CheckedFile reads a data file forwards, and throws kCorrupt as a damaged chunk goes by.
class CheckedFile : public ReadOnlyFile {
 public:
  struct Range {
    uint64_t length;
    uint32_t checksum;  // The range's CRC32C.
  };
  using Ranges = std::map<uint64_t, Range>;  // By offset.

  static constexpr size_t kBufferBytes = 2 * kMiB;  // A good size for CheckAll.

  // `padding` is the number of zeros that follow the chunk.
  static void AddChunk(Ranges& ranges, uint64_t offset, uint64_t length, uint32_t checksum,
                       size_t padding = 0);

  // The arguments must outlive it.
  CheckedFile(File& file, const Ranges& ranges, const std::string& path);

  // Reads must not skip any part of a range.
  size_t ReadSome(uint64_t offset, MutableBytes into) override;
  uint64_t size() const override { return file_.size(); }

  // Reads all ranges, and little else. `buffer` is aligned for direct I/O.
  void CheckAll(MutableBytes buffer);

 private:
  File& file_;
  Ranges::const_iterator next_;
  const Ranges::const_iterator end_;
  const std::string& path_;
  uint64_t last_end_ = 0;  // The end of the last range.
  uint32_t checksum_ = 0;  // The CRC32C of as much of the next range as has gone by.
};

}  // namespace tensorkeep
