#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"
#include "system/pages.h"

// How files are read and made, on any storage. Paths are absolute, or URLs. Failures are thrown as
// Error, with the errno if there is one.
namespace tensorkeep {

// What direct I/O needs of addresses, offsets and sizes.
inline constexpr size_t kDirectAlignment = 4096;

// kDirect asks to bypass the page cache, and promises aligned transfers. Where the file system
// refuses, it works like kCached. kDirectUnlessCached reads from the cache if that has the whole
// file already, so it is no check of the disk.
enum class Caching { kCached, kDirect, kDirectUnlessCached };

// An open file. Destroying it closes it. Transfers may run concurrently.
class File {
 public:
  virtual ~File() = default;

  // Reads and writes may transfer less than was asked. Reading nothing means the end of the file.
  virtual size_t ReadSome(uint64_t offset, MutableBytes into) = 0;
  virtual size_t WriteSome(uint64_t offset, Bytes bytes) = 0;

  virtual uint64_t size() const = 0;  // When it was opened.

  // Whether the file has been written to since it had this size and time, as far as it can tell.
  virtual bool HasChangedSince(uint64_t /*size*/, uint64_t /*modified_ns*/) { return false; }

  // Maps a range that starts at a page, privately: writes to the pages never reach the file. Empty
  // if the bytes have to be read instead. Throws kUnsupported if the storage cannot be mapped.
  virtual Pages Map(uint64_t /*offset*/, size_t /*size*/) {
    throw Error(Code::kUnsupported,
                "it is not on this machine, so it cannot be mapped; a restore without mmap fills "
                "the Hub's cache, and convert() makes a local file");
  }

  // Lends a new file the Sink::write_buffer_bytes() that it would otherwise allocate, until it
  // is closed or destroyed. Comes before the first write.
  virtual void UseBuffer(MutableBytes /*buffer*/) {}

  // Says how large a new file may become, for a storage that must choose the size of its parts in
  // advance. Comes before the first write.
  virtual void ExpectAtMost(uint64_t /*bytes*/) {}

  // Says that writes up to `size` are about to come side by side. File systems run those that
  // extend a file one after the other, unless the room has been set aside.
  virtual void Reserve(uint64_t /*size*/) {}

  // Ends Caching::kDirect, and with it the need for alignment. Not beside a transfer.
  virtual void UseCache() {}

  // Makes the contents durable, though not the name, and closes the file.
  virtual void SyncAndClose() = 0;
};

class ReadOnlyFile : public File {
 public:
  size_t WriteSome(uint64_t /*offset*/, Bytes /*bytes*/) override {
    throw Error(Code::kIo, "the file is open only for reading");
  }
  void SyncAndClose() override {}
};

struct FileInfo {
  enum class Kind { kAbsent, kDirectory, kOther };

  Kind kind = Kind::kAbsent;
  uint32_t permissions = 0;
  uint64_t id = 0;          // Follows the file through renames; may be reused after it is gone.
  uint64_t changed_ns = 0;  // Tells a reused id from its predecessor.
  uint64_t size = 0;
  uint64_t modified_ns = 0;  // The last change of its contents.
  uint32_t group = 0;
  uint64_t links = 1;  // The number of its names.
  uint64_t allocated_bytes = 0;

  bool exists() const { return kind != Kind::kAbsent; }
  bool operator==(const FileInfo&) const = default;
};

// All that a reader needs of a storage. Thread-safe.
class Source {
 public:
  struct Location {
    std::string path;
    FileInfo info;
    bool operator==(const Location&) const = default;
  };

  struct Entry {
    std::string name;
    std::optional<FileInfo::Kind> kind;  // As Stat would give it. Set if the listing tells.
  };

  virtual ~Source() = default;

  // Null if there is no regular file at the path.
  virtual std::unique_ptr<File> Open(const std::string& path, Caching caching) = 0;

  // Does not follow a final symbolic link.
  virtual FileInfo Stat(const std::string& path) = 0;

  // Empty if there is no such directory.
  virtual std::vector<std::string> List(const std::string& directory) = 0;

  virtual std::vector<Entry> ListEntries(const std::string& directory) {
    std::vector<Entry> entries;
    for (std::string& name : List(directory)) entries.push_back({std::move(name), std::nullopt});
    return entries;
  }

  // Where the path leads, without symbolic links, even if nothing is there yet. "" if not even the
  // directory above that place exists.
  virtual std::string RealPath(const std::string& path) { return path; }

  // Where the files that were last committed to a path are now. While a commit is under way or was
  // cut off, that may be a hidden directory. The result changes with each commit.
  virtual Location Locate(const std::string& path) {
    const std::string real = RealPath(path);
    return {real, real.empty() ? FileInfo() : Stat(real)};
  }
};

// What it takes to fill the directory of a transaction. Nothing that a Sink creates is more
// readable than the directory that it is created in. Thread-safe.
class Sink {
 public:
  virtual ~Sink() = default;

  // How much memory a file of at most that size holds while it is being written.
  virtual size_t write_buffer_bytes(uint64_t /*most_bytes*/) const { return 0; }

  // How the files that Create makes in a directory are written.
  struct Traits {
    bool takes_any_order = false;
    bool writes_by_dma = false;  // Otherwise a write keeps a core busy, even with Caching::kDirect.
  };
  virtual Traits TraitsOf(const std::string& /*directory*/) { return {}; }

  // Whether closing a file is what sends it. Otherwise a sync only makes it durable, and may be put
  // off.
  virtual bool uploads_on_close() const { return true; }

  // A file to be written from start to end. Fails if the path exists.
  virtual std::unique_ptr<File> Create(const std::string& path, Caching caching) = 0;

  // A file to be written in any order. A storage that cannot take that keeps the contents in the
  // local `spool_directory` until the file is closed.
  virtual std::unique_ptr<File> CreateForRandomWrites(const std::string& path,
                                                      const std::string& /*spool_directory*/) {
    return Create(path, Caching::kCached);
  }

  // Does nothing if the path exists.
  virtual void MakeSubdirectory(const std::string& path) = 0;

  // Makes durable the names that were added to, renamed in and removed from a directory.
  virtual void SyncDirectory(const std::string& path) = 0;

  // Makes a hard link. False if that fails for any reason, since the caller can do without.
  virtual bool Link(const std::string& from, const std::string& to) = 0;

  // Whether the storage itself copies a file, with no byte passing through this process. Such a
  // copy takes the place of a hard link.
  virtual bool copies_remotely() const { return false; }

  // Makes a durable copy of a file of `size` bytes, or throws. False if `from` is gone.
  virtual bool CopyRemotely(const std::string& /*from*/, uint64_t /*size*/,
                            const std::string& /*to*/) {
    return false;
  }

  // Removes a file, a link or an empty directory, if it is there.
  virtual void Remove(const std::string& path, FileInfo::Kind kind) = 0;
};

}  // namespace tensorkeep
