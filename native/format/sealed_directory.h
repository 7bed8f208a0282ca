#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "format/seal.h"
#include "storage/file_system.h"

namespace tensorkeep {

// A metadata file whose text the caller supplies.
struct Document {
  std::string name;
  std::string text;
  // Where the text has 19 digits to be replaced by the time of the commit, in nanoseconds.
  std::optional<size_t> timestamp_at;
};

uint64_t NowNs();

// An empty directory that is being filled, and ends with a seal over its files. Thread-safe.
class SealedDirectory {
 public:
  SealedDirectory(Storage& storage, std::string path) : storage_(storage), path_(std::move(path)) {}

  // Where a file goes. Makes the directory that its name starts with, if it starts with one.
  std::string Prepare(std::string_view name);

  const std::string& path() const { return path_; }

  void Write(std::string_view name, std::string_view contents);
  void Write(const Document& document);

  // For a durable file that was made in another way.
  void Record(SealedFile file);

  // Comes last. Leaves the whole directory durable, and returns the size of its files.
  uint64_t Seal();

 private:
  Storage& storage_;
  const std::string path_;
  std::mutex mutex_;  // Guards all below.
  std::vector<SealedFile> files_;
  std::vector<std::string> subdirectories_;
};

}  // namespace tensorkeep
