#pragma once

#include <deque>
#include <string>

#include "base/mutex.h"
#include "storage/files.h"
#include "storage/readers.h"
#include "storage/source.h"

namespace tensorkeep {

// The files of an open checkpoint, by number. Another program may make a file for each chunk, so
// only a few are kept open, besides pinned ones; one that was replaced since it was added is
// refused. Symbolic links are followed. Thread-safe.
class FileSet {
 public:
  struct Found {
    FileInfo info;
    uint32_t number = 0;  // Unless it is a directory.
  };

  // Files that are wanted with kDirect are opened with `direct`.
  FileSet(Source& source, std::string directory, Caching direct = Caching::kDirect)
      : source_(source), directory_(std::move(directory)), direct_(direct) {}

  const std::string& directory() const { return directory_; }
  const std::string& storage() const { return storage_; }

  // Names are relative to the directory, which itself is "". Throws kCorrupt for one that leads
  // out of it. A file that is absent gets a number too, and counts as empty.
  Found Add(const std::string& name);
  std::vector<std::string> List(const std::string& name);

  // A file that stays open, and so stays readable if it is replaced or removed. Null if missing.
  uint32_t AddPinned(const std::string& name, std::shared_ptr<File> file);
  bool IsPinned(uint32_t number);

  // Bytes that serve as a file.
  uint32_t AddContents(const std::string& name, std::string contents);

  // Throws kCorrupt if the file is missing.
  std::shared_ptr<File> Open(uint32_t number, Caching wanted);
  std::string NameOf(uint32_t number);

  // Call after a read. Throws if a local file has been written to in place since it was added, as
  // torch.save and cp do: its bytes then no longer match what was parsed.
  void CheckNotRewritten(uint32_t number, File& file);

  // The users who may read all files that were added, wherever the directory lies.
  Readers ReadersOfFiles();

  // Reads as much of the range as the file holds.
  std::string Read(uint32_t number, uint64_t offset, size_t length);

 private:
  struct Entry {
    std::string name;
    FileInfo info;
    std::shared_ptr<File> file;
    std::shared_ptr<File> direct_file;
    bool is_pinned = false;
  };

  std::string PathOf(const std::string& name) const;
  FileInfo Look(const std::string& name);

  Source& source_;
  const std::string directory_;
  const std::string storage_ = StorageNameOf(directory_);  // It takes a system call for each name.
  const Caching direct_;
  Mutex mutex_;
  std::deque<Entry> entries_ GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<File>*> open_ GUARDED_BY(mutex_);  // Oldest first.
};

}  // namespace tensorkeep
