#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"

// The one seam between the engine and the file system. Each method is about one system call, so a
// test can fail, lose or tear any of them. Failures are thrown as Error, with the errno.
namespace tensorkeep {

// What direct I/O needs of addresses, offsets and sizes.
inline constexpr size_t kDirectAlignment = 4096;

// kDirect asks to bypass the page cache, and promises aligned transfers. Where the file system
// refuses, it works like kCached.
enum class Caching { kCached, kDirect };

class ObjectStore;

// An open file. Destroying it closes it. Transfers may run concurrently.
class File {
 public:
  virtual ~File() = default;

  // These may transfer less than was asked. Reading nothing means the end of the file.
  virtual size_t ReadSome(uint64_t offset, MutableBytes into) = 0;
  virtual size_t WriteSome(uint64_t offset, Bytes bytes) = 0;

  virtual uint64_t size() const = 0;  // When it was opened.

  // Lends a new file the Storage::write_buffer_bytes() that it would otherwise allocate, until it
  // is closed or destroyed. Comes before the first write.
  virtual void UseBuffer(MutableBytes /*buffer*/) {}

  // Makes the contents durable, though not the name, and closes the file.
  virtual void SyncAndClose() = 0;
};

// Held until it is destroyed or its process dies.
class FileLock {
 public:
  virtual ~FileLock() = default;

  // False on a file system without locks, where this excludes nobody.
  virtual bool enforced() const = 0;

  // On a store, a lock can be lost by silence, and giving it up takes a request. Confirm throws if
  // it has been lost. Without Release, others have to wait until it lapses.
  virtual void Confirm() {}
  virtual void Release() {}
};

struct FileInfo {
  enum class Kind { kAbsent, kDirectory, kOther };

  Kind kind = Kind::kAbsent;
  uint32_t permissions = 0;
  uint64_t id = 0;          // Follows the file through renames; may be reused after it is gone.
  uint64_t changed_ns = 0;  // Tells a reused id from its predecessor.
  uint64_t size = 0;
  uint64_t modified_ns = 0;  // Of its contents.

  bool exists() const { return kind != Kind::kAbsent; }
  bool operator==(const FileInfo&) const = default;
};

// Thread-safe. Paths are absolute.
class Storage {
 public:
  virtual ~Storage() = default;

  // The object store behind it, if it is one. Paths are then URLs.
  virtual ObjectStore* objects() { return nullptr; }

  // How much memory a file holds while it is being written.
  virtual size_t write_buffer_bytes() const { return 0; }

  // Fails if the path exists.
  virtual std::unique_ptr<File> Create(const std::string& path, Caching caching) = 0;

  // Null if there is no regular file at the path.
  virtual std::unique_ptr<File> Open(const std::string& path, Caching caching) = 0;

  // Creates the file if need be. Null if someone else, in this process or another, has the lock.
  virtual std::unique_ptr<FileLock> TryLock(const std::string& path) = 0;

  // Does not follow a final symbolic link.
  virtual FileInfo Stat(const std::string& path) = 0;

  // Where the path leads, without symbolic links, even if nothing is there yet. "" if not even the
  // directory above that place exists.
  virtual std::string RealPath(const std::string& path) = 0;

  virtual std::vector<std::string> List(const std::string& directory) = 0;

  // False if the path exists.
  virtual bool MakeDirectory(const std::string& path, uint32_t permissions) = 0;

  // Makes durable the names that were added to, renamed in and removed from a directory.
  virtual void SyncDirectory(const std::string& path) = 0;

  // Renames a directory atomically. False if `from` is absent, or `to` is a directory with entries.
  virtual bool Rename(const std::string& from, const std::string& to) = 0;

  enum class Exchanged { kDone, kAbsent, kUnsupported };

  // Swaps two paths atomically.
  virtual Exchanged Exchange(const std::string& a, const std::string& b) = 0;

  // Makes a hard link. False if that fails for any reason, since the caller can do without.
  virtual bool Link(const std::string& from, const std::string& to) = 0;

  // Removes a file, a link or an empty directory, if it is there.
  virtual void Remove(const std::string& path, FileInfo::Kind kind) = 0;
};

// The machine's own file systems. Never destroyed.
Storage& LocalStorage();

// The storage that a path lies in. Never destroyed.
Storage& StorageFor(const std::string& path);

}  // namespace tensorkeep
