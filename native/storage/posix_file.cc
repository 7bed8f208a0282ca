#include "storage/posix_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <random>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "base/error.h"
#include "system/facility.h"

namespace tensorkeep {
namespace {

constexpr size_t kMaxTransfer = kGiB;  // macOS refuses transfers of 2 GiB and more.

// Set after opening, not by open(): where that refuses O_DIRECT it has already created the file.
bool SetDirect([[maybe_unused]] int descriptor, [[maybe_unused]] bool direct) {
#if defined(O_DIRECT)
  return fcntl(descriptor, F_SETFL, direct ? O_DIRECT : 0) == 0;
#elif defined(F_NOCACHE)
  // macOS takes any alignment, and uses the cache for pages that it has already.
  return fcntl(descriptor, F_NOCACHE, direct ? 1 : 0) == 0;
#else
  return false;
#endif
}

// Whether the page cache has all of a file, by a sample. The places are drawn anew each time, since
// asking for a page that is absent may have the kernel fetch it.
bool IsInPageCache([[maybe_unused]] int descriptor, [[maybe_unused]] uint64_t size) {
#ifdef __linux__
  constexpr int kNoWait = 8;  // RWF_NOWAIT. Both it and the call go by number, for musl.
  constexpr uint64_t kSamples = 16;
  if (size < kSamples) return false;
  thread_local std::mt19937_64 random(std::random_device{}());
  for (uint64_t part = kSamples; part-- > 0;) {
    char byte = 0;
    const iovec into{&byte, 1};
    const uint64_t offset = size / kSamples * part + random() % (size / kSamples);
    if (syscall(SYS_preadv2, descriptor, &into, 1, offset, 0, kNoWait) != 1) return false;
  }
  return true;
#else
  return false;
#endif
}

class PosixFile : public File {
 public:
  PosixFile(Descriptor descriptor, std::string path, uint64_t size, Caching caching)
      : descriptor_(std::move(descriptor)),
        path_(std::move(path)),
        size_(size),
        opened_direct_(caching != Caching::kCached && MayUse(Facility::kDirectIo) &&
                       (caching == Caching::kDirect || !IsInPageCache(descriptor_.get(), size)) &&
                       SetDirect(descriptor_.get(), true)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    return Transfer("read", [&] {
      return pread(descriptor_.get(), into.data(), std::min(into.size(), kMaxTransfer),
                   static_cast<off_t>(offset));
    });
  }

  size_t WriteSome(uint64_t offset, Bytes bytes) override {
    const size_t written = Transfer("write", [&] {
      return pwrite(descriptor_.get(), bytes.data(), std::min(bytes.size(), kMaxTransfer),
                    static_cast<off_t>(offset));
    });
    if (written == 0) throw SystemError(ENOSPC, "write", path_);
    return written;
  }

  uint64_t size() const override { return size_; }

  bool HasChangedSince(uint64_t size, uint64_t modified_ns) override {
    struct stat status {};
    if (Uninterrupted([&] { return fstat(descriptor_.get(), &status); }) != 0)
      throw SystemError(errno, "look up", path_);
    return static_cast<uint64_t>(status.st_size) != size || ModifiedNs(status) != modified_ns;
  }

  Pages Map(uint64_t offset, size_t size) override {
    // Without MAP_NORESERVE, a model that is larger than memory would be refused as writable.
    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                             descriptor_.get(), static_cast<off_t>(offset));
    if (start == MAP_FAILED && errno == ENODEV)
      throw Error(Code::kUnsupported, "its file system cannot map files; leave out mmap", ENODEV);
    if (start == MAP_FAILED) throw SystemError(errno, "map", path_);
    // The lock lasts as long as the mapping, and keeps CreateOrTruncate from rewriting the file.
    flock(descriptor_.get(), LOCK_SH | LOCK_NB);
    return Pages(MutableBytes(static_cast<uint8_t*>(start), size));
  }

  // A failure is left for the writes to meet. Not posix_fallocate, which may write zeros itself.
  void Reserve([[maybe_unused]] uint64_t size) override {
#ifdef __linux__
    if (opened_direct_) fallocate(descriptor_.get(), 0, 0, static_cast<off_t>(size));
#endif
  }

  void UseCache() override {
    if (opened_direct_) SetDirect(descriptor_.get(), false);
  }

  void SyncAndClose() override {
    // A failed sync is final: the kernel may have dropped the data, and a retry would succeed.
    if (SyncDescriptor(descriptor_.get()) != 0) throw SystemError(errno, "sync", path_);
    if (close(descriptor_.Release()) != 0 && errno != EINTR)
      throw SystemError(errno, "close", path_);
  }

 private:
  template <typename Call>
  size_t Transfer(const char* action, Call call) {
    ssize_t result = Uninterrupted(call);
    // Some file systems accept O_DIRECT and then refuse the transfer; and a short transfer can
    // leave the rest unaligned.
    if (result < 0 && errno == EINVAL && opened_direct_ && SetDirect(descriptor_.get(), false)) {
      result = Uninterrupted(call);
    }
    if (result < 0) throw SystemError(errno, action, path_);
    return static_cast<size_t>(result);
  }

  Descriptor descriptor_;
  const std::string path_;
  const uint64_t size_;
  const bool opened_direct_;
};

}  // namespace

Descriptor OpenDescriptor(const std::string& path, int flags, mode_t mode) {
  return Descriptor(Uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC, mode); }));
}

uint64_t Nanoseconds(timespec time) {
  return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + static_cast<uint64_t>(time.tv_nsec);
}

uint64_t ModifiedNs(const struct stat& status) {
#ifdef __APPLE__
  return Nanoseconds(status.st_mtimespec);
#else
  return Nanoseconds(status.st_mtim);
#endif
}

int SyncDescriptor(int descriptor) {
#ifdef F_FULLFSYNC
  // On macOS, fsync leaves the data in the drive's cache.
  if (Uninterrupted([&] { return fcntl(descriptor, F_FULLFSYNC); }) == 0) return 0;
  if (errno != ENOTSUP && errno != ENOTTY && errno != EINVAL) return -1;
#endif
  return Uninterrupted([&] { return fsync(descriptor); });
}

std::unique_ptr<File> NewPosixFile(Descriptor descriptor, std::string path, uint64_t size,
                                   Caching caching) {
  return std::make_unique<PosixFile>(std::move(descriptor), std::move(path), size, caching);
}

}  // namespace tensorkeep
