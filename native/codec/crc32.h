#pragma once

#include <atomic>

#include "base/bytes.h"

namespace tensorkeep {

// Zip's CRC-32 of `bytes`, continuing from the checksum of whatever came before them.
uint32_t Crc32(Bytes bytes, uint32_t before = 0);

// Checks the CRC-32 of bytes that come in parts, in any order. Thread-safe.
class Crc32Check {
 public:
  Crc32Check(uint64_t size, uint32_t expected) : size_(size), expected_(expected) {}

  // With the last part, throws kCorrupt if they do not match.
  void Add(uint64_t offset, Bytes part);

 private:
  const uint64_t size_;
  const uint32_t expected_;
  std::atomic<uint64_t> seen_ = 0;
  std::atomic<uint32_t> crc32_ = 0;
};

}  // namespace tensorkeep
