#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <thread>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "base/error.h"
#include "storage/files.h"
#include "storage/mounts.h"
#include "storage/posix_file.h"
#include "system/facility.h"

namespace tensorkeep {
namespace {

bool LeadsNowhere(int error) { return error == ENOENT || error == ENOTDIR; }

// Returns 0, or -1 with errno set.
int SwapNames([[maybe_unused]] const char* a, [[maybe_unused]] const char* b) {
#if defined(__APPLE__)
  return renamex_np(a, b, RENAME_SWAP);
#elif defined(__linux__)
  // By number, since musl has no renameat2().
  constexpr unsigned kRenameExchange = 2;
  return static_cast<int>(syscall(SYS_renameat2, AT_FDCWD, a, AT_FDCWD, b, kRenameExchange));
#else
  errno = ENOSYS;
  return -1;
#endif
}

std::string Resolve(const std::string& path) {
  for (;;) {
    const std::unique_ptr<char, decltype(&free)> real(realpath(path.c_str(), nullptr), free);
    if (real) return real.get();
    if (LeadsNowhere(errno)) return "";
    if (errno != EINTR) throw SystemError(errno, "look up", path);
  }
}

// The mode of a new file: closed to the users to whom its directory is closed.
mode_t ModeForFileAt(const std::string& path) {
  struct stat directory {};
  if (Uninterrupted([&] { return stat(ParentOf(path).c_str(), &directory); }) != 0)
    throw SystemError(errno, "create", path);
  const mode_t may_read = (directory.st_mode & 011) << 2;
  return 0600 | may_read | (directory.st_mode & (may_read >> 1));
}

// O_NONBLOCK keeps a pipe in a file's place from blocking for ever. But the flag also has a file
// that a file server has leased refused, until the kernel has the lease back: within 45 s by
// default.
Descriptor OpenToRead(const std::string& path) {
  using std::chrono::milliseconds;
  for (milliseconds waited{0};;) {
    Descriptor file = OpenDescriptor(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (file.get() >= 0 || errno != EWOULDBLOCK || waited > std::chrono::minutes(2)) return file;
    const milliseconds pause = std::clamp(waited / 4, milliseconds(1), milliseconds(100));
    std::this_thread::sleep_for(pause);
    waited += pause;
  }
}

class PosixLock : public FileLock {
 public:
  PosixLock(Descriptor descriptor, bool enforced)
      : descriptor_(std::move(descriptor)), enforced_(enforced) {}

  bool enforced() const override { return enforced_; }

 private:
  Descriptor descriptor_;
  bool enforced_;
};

// Whether File::Map has the file mapped, in any process, as far as locks tell.
bool IsMapped(const std::string& path) {
  const Descriptor file = OpenDescriptor(path, O_WRONLY | O_NOFOLLOW);
  return file.get() >= 0 && flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

class PosixFileSystem : public FileSystem {
 public:
  std::unique_ptr<File> Create(const std::string& path, Caching caching) override {
    Descriptor file = OpenDescriptor(path, O_RDWR | O_CREAT | O_EXCL, ModeForFileAt(path));
    if (file.get() < 0) throw SystemError(errno, "create", path);
    return NewPosixFile(std::move(file), path, 0, caching);
  }

  std::unique_ptr<File> CreateOrTruncate(const std::string& path) override {
    if (IsMapped(path)) {
      throw Error(Code::kIo,
                  Concat(path,
                         " is mapped, and can be replaced here only by rewriting "
                         "it; dispose of its tensors first"),
                  EBUSY);
    }
    Descriptor file = OpenDescriptor(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW);
    if (file.get() < 0) throw SystemError(errno, "replace", path);
    return NewPosixFile(std::move(file), path, 0, Caching::kCached);
  }

  Traits TraitsOf(const std::string& directory) override {
    const Mount mount = MountOf(directory);
    return {mount.takes_any_order, !mount.copies_writes && MayUse(Facility::kDirectIo)};
  }

  bool RemovesOpenFiles(const std::string& directory) override {
    return MountOf(directory).is_native;
  }

  bool IsMountPoint(const std::string& path) override {
    struct stat own {};
    struct stat parent {};
    return lstat(path.c_str(), &own) == 0 && S_ISDIR(own.st_mode) &&
           lstat(ParentOf(path).c_str(), &parent) == 0 && own.st_dev != parent.st_dev;
  }

  std::unique_ptr<File> Open(const std::string& path, Caching caching) override {
    Descriptor file = OpenToRead(path);
    if (file.get() < 0 && LeadsNowhere(errno)) return nullptr;
    struct stat status {};
    if (file.get() < 0 || Uninterrupted([&] { return fstat(file.get(), &status); }) != 0) {
      throw SystemError(errno, "open", path);
    }
    if (!S_ISREG(status.st_mode)) return nullptr;
    return NewPosixFile(std::move(file), path, static_cast<uint64_t>(status.st_size), caching);
  }

  std::unique_ptr<FileLock> TryLock(const std::string& path) override {
    // NFS grants an exclusive lock only on a file that is open for writing.
    Descriptor file = OpenDescriptor(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (file.get() < 0) throw SystemError(errno, "create", path);
    if (!MayUse(Facility::kLocks)) return std::make_unique<PosixLock>(std::move(file), false);
    if (Uninterrupted([&] { return flock(file.get(), LOCK_EX | LOCK_NB); }) != 0) {
      if (errno == EWOULDBLOCK) return nullptr;
      if (errno != ENOLCK && errno != EINVAL && !IsNotSupported(errno))
        throw SystemError(errno, "lock", path);
      return std::make_unique<PosixLock>(std::move(file), false);
    }
    // The last holder may have removed the file since it was opened.
    struct stat status {};
    if (Uninterrupted([&] { return fstat(file.get(), &status); }) != 0) {
      throw SystemError(errno, "lock", path);
    }
    if (Stat(path).id != status.st_ino) return nullptr;
    return std::make_unique<PosixLock>(std::move(file), true);
  }

  FileInfo Stat(const std::string& path) override {
    struct stat status {};
    if (Uninterrupted([&] { return lstat(path.c_str(), &status); }) != 0) {
      if (LeadsNowhere(errno)) return {};
      throw SystemError(errno, "look up", path);
    }
#ifdef __APPLE__
    const timespec changed = status.st_ctimespec;
#else
    const timespec changed = status.st_ctim;
#endif
    return {
        .kind = S_ISDIR(status.st_mode) ? FileInfo::Kind::kDirectory : FileInfo::Kind::kOther,
        .permissions = status.st_mode & 0777U,
        .id = status.st_ino,
        .changed_ns = Nanoseconds(changed),
        .size = static_cast<uint64_t>(status.st_size),
        .modified_ns = ModifiedNs(status),
        .group = status.st_gid,
        .links = status.st_nlink,
        .allocated_bytes = 512 * static_cast<uint64_t>(status.st_blocks),
    };
  }

  std::string RealPath(const std::string& path) override {
    std::string place = path;
    // Ends, since a loop of links makes realpath() fail with ELOOP.
    for (;;) {
      if (std::string real = Resolve(place); !real.empty()) return real;
      const std::string parent = Resolve(ParentOf(place));
      if (parent.empty()) return "";
      std::string text(PATH_MAX, '\0');
      const ssize_t size = readlink(place.c_str(), text.data(), text.size());
      if (size <= 0) return JoinPath(parent, NameOf(place));
      text.resize(static_cast<size_t>(size));
      while (text.size() > 1 && text.back() == '/') text.pop_back();
      place = text[0] == '/' ? text : JoinPath(parent, text);
    }
  }

  std::vector<std::string> List(const std::string& directory) override {
    std::vector<std::string> names;
    for (Entry& entry : ListEntries(directory)) names.push_back(std::move(entry.name));
    return names;
  }

  std::vector<Entry> ListEntries(const std::string& directory) override {
    Descriptor opened = OpenDescriptor(directory, O_RDONLY | O_DIRECTORY);
    if (opened.get() < 0 && LeadsNowhere(errno)) return {};
    DIR* const stream = opened.get() < 0 ? nullptr : fdopendir(opened.get());
    if (stream == nullptr) throw SystemError(errno, "list", directory);
    opened.Release();
    const std::unique_ptr<DIR, int (*)(DIR*)> closer(stream, closedir);
    std::vector<Entry> entries;
    for (;;) {
      errno = 0;
      const dirent* entry = readdir(stream);
      if (entry == nullptr && errno == 0) return entries;
      if (entry == nullptr) throw SystemError(errno, "list", directory);
      const std::string_view name = entry->d_name;
      if (name == "." || name == "..") continue;
      entries.push_back({std::string(name), std::nullopt});
      if (entry->d_type == DT_UNKNOWN) continue;
      entries.back().kind =
          entry->d_type == DT_DIR ? FileInfo::Kind::kDirectory : FileInfo::Kind::kOther;
    }
  }

  bool MakeDirectory(const std::string& path, uint32_t permissions) override {
    const auto mode = static_cast<mode_t>(permissions);
    if (Uninterrupted([&] { return mkdir(path.c_str(), mode); }) == 0) return true;
    if (errno == EEXIST) return false;
    throw SystemError(errno, "create the directory", path);
  }

  void Restrict(const std::string& directory, const Readers& readers) override {
    if (readers.is_everyone()) return;
    struct stat status {};
    if (Uninterrupted([&] { return stat(directory.c_str(), &status); }) != 0)
      throw SystemError(errno, "look up", directory);
    auto mode = static_cast<mode_t>(status.st_mode & (07000 | readers.mask()));
    if (const gid_t group = readers.group_id.value_or(status.st_gid);
        readers.group_id && (group != status.st_gid || group != getegid())) {
      const auto give = [&] { return chown(directory.c_str(), static_cast<uid_t>(-1), group); };
      mode = Uninterrupted(give) == 0 ? mode | S_ISGID : mode & 07700;
    }
    if (mode != (status.st_mode & 07777)) SetPermissions(directory, mode);
  }

  void SetPermissions(const std::string& path, uint32_t permissions) override {
    const auto mode = static_cast<mode_t>(permissions);
    // EPERM: the file system has no modes (FAT, some FUSE mounts), or a volume is another user's.
    if (Uninterrupted([&] { return chmod(path.c_str(), mode); }) != 0 && errno != EPERM &&
        !IsNotSupported(errno)) {
      throw SystemError(errno, "set the mode of", path);
    }
  }

  void SyncDirectory(const std::string& path) override {
    const Descriptor directory = OpenDescriptor(path, O_RDONLY | O_DIRECTORY);
    if (directory.get() < 0) throw SystemError(errno, "open", path);
    // EINVAL: this file system has no such operation (SMB, some FUSE mounts).
    if (SyncDescriptor(directory.get()) != 0 && errno != EINVAL && !IsNotSupported(errno)) {
      throw SystemError(errno, "sync", path);
    }
  }

  bool Rename(const std::string& from, const std::string& to) override {
    if (Uninterrupted([&] { return rename(from.c_str(), to.c_str()); }) == 0) return true;
    const int error = errno;
    if (error == ENOTEMPTY || error == EEXIST || error == ENOENT) return false;
    throw SystemError(error, "rename", Concat(from, " to ", to));
  }

  Exchanged Exchange(const std::string& a, const std::string& b) override {
    if (!MayUse(Facility::kExchange)) return Exchanged::kUnsupported;
    if (Uninterrupted([&] { return SwapNames(a.c_str(), b.c_str()); }) == 0)
      return Exchanged::kDone;
    if (errno == ENOENT) return Exchanged::kAbsent;
    // ENOTEMPTY comes from a driver that ignores the flag, and tries a plain rename.
    if (errno == EINVAL || errno == ENOTEMPTY || IsNotSupported(errno))
      return Exchanged::kUnsupported;
    throw SystemError(errno, "replace", b);
  }

  bool Link(const std::string& from, const std::string& to) override {
    return MayUse(Facility::kHardLinks) &&
           Uninterrupted([&] { return link(from.c_str(), to.c_str()); }) == 0;
  }

  void Remove(const std::string& path, FileInfo::Kind kind) override {
    const auto remove = kind == FileInfo::Kind::kDirectory ? rmdir : unlink;
    if (Uninterrupted([&] { return remove(path.c_str()); }) != 0 && errno != ENOENT) {
      throw SystemError(errno, "remove", path);
    }
  }
};

}  // namespace

FileSystem& LocalFileSystem() {
  static FileSystem* const disk =
      new PosixFileSystem;  // Threads may use it while the process exits.
  return *disk;
}

}  // namespace tensorkeep
