#pragma once

#include <memory>
#include <string>

#include "storage/source.h"

namespace tensorkeep {

// Bytes that MemorySource() offers as a file, alone in its directory, for as long as this lives.
class MemoryFileLoan {
 public:
  explicit MemoryFileLoan(Bytes bytes);
  MemoryFileLoan(const MemoryFileLoan&) = delete;
  MemoryFileLoan& operator=(const MemoryFileLoan&) = delete;

  // Waits for the reads that are under way. Later ones fail, so the bytes may then be freed.
  ~MemoryFileLoan();

  const std::string& path() const { return path_; }

 private:
  const std::string path_;
};

// The files under memory://. Never destroyed.
Source& MemorySource();

}  // namespace tensorkeep
