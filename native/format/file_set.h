#pragma once

#include <deque>
#include <mutex>
#include <string>

#include "storage/file_system.h"

namespace tensorkeep {

// The files of another program's checkpoint, by number. There may be a file for each chunk, so only
// a few are kept open; one that was replaced since it was added is refused. Symbolic links are
// followed. Thread-safe.
class FileSet {
 public:
  struct Found {
    FileInfo info;
    uint32_t number = 0;  // Unless it is a directory.
  };

  FileSet(Storage& storage, std::string directory)
      : storage_(storage), directory_(std::move(directory)) {}

  // Names are relative to the directory, which itself is "". Throws kCorrupt for one that leads
  // out of it. A file that is absent gets a number too, and counts as empty.
  Found Add(const std::string& name);
  std::vector<std::string> List(const std::string& name);

  // Bytes that serve as a file.
  uint32_t AddContents(const std::string& name, std::string contents);

  std::shared_ptr<File> Open(uint32_t number, Caching wanted);
  std::string NameOf(uint32_t number);

  // As much of the range as the file holds.
  std::string Read(uint32_t number, uint64_t offset, size_t length);

 private:
  struct Entry {
    std::string name;
    FileInfo info;
    std::shared_ptr<File> file;
    std::shared_ptr<File> direct_file;
  };

  std::string PathOf(const std::string& name) const;
  FileInfo Look(const std::string& name);

  Storage& storage_;
  const std::string directory_;
  std::mutex mutex_;
  std::deque<Entry> entries_;
  std::deque<std::shared_ptr<File>*> open_;  // Oldest first.
};

}  // namespace tensorkeep
