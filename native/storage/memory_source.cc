#include "storage/memory_source.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "base/mutex.h"

namespace tensorkeep {
namespace {

struct LentBytes {
  explicit LentBytes(Bytes lent) : bytes(lent) {}

  const Bytes bytes;
  std::shared_mutex reading;  // Guards `is_returned`, and is shared while `bytes` are copied.
  bool is_returned = false;
};

class LentFile : public ReadOnlyFile {
 public:
  explicit LentFile(std::shared_ptr<LentBytes> lent) : lent_(std::move(lent)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    const std::shared_lock lock(lent_->reading);
    if (lent_->is_returned) throw Error(Code::kIo, "the bytes are no longer open");
    const Bytes rest = lent_->bytes.subspan(std::min(offset, size()));
    const Bytes part = rest.first(std::min(rest.size(), into.size()));
    std::ranges::copy(part, into.begin());
    return part.size();
  }

  uint64_t size() const override { return lent_->bytes.size(); }

 private:
  const std::shared_ptr<LentBytes> lent_;
};

class LentFiles : public Source {
 public:
  static LentFiles& Shared() {
    static auto* const files = new LentFiles;
    return *files;
  }

  std::string Add(Bytes bytes) {
    const MutexLock lock(mutex_);
    std::string path = Concat("memory://loans/", ++last_number_, "/bytes");
    files_.emplace(path, std::make_shared<LentBytes>(bytes));
    return path;
  }

  void Remove(const std::string& path) {
    MutexLock lock(mutex_);
    const std::shared_ptr<LentBytes> lent = files_.extract(path).mapped();
    lock.Unlock();
    const std::unique_lock no_readers(lent->reading);
    lent->is_returned = true;
  }

  std::unique_ptr<File> Open(const std::string& path, Caching /*caching*/) override {
    const MutexLock lock(mutex_);
    const auto found = files_.find(path);
    return found == files_.end() ? nullptr : std::make_unique<LentFile>(found->second);
  }

  FileInfo Stat(const std::string& path) override {
    const std::unique_ptr<File> file = Open(path, Caching::kCached);
    return file ? FileInfo{.kind = FileInfo::Kind::kOther, .size = file->size()} : FileInfo();
  }

  std::vector<std::string> List(const std::string& /*directory*/) override { return {}; }

 private:
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<LentBytes>> files_ GUARDED_BY(mutex_);
  uint64_t last_number_ GUARDED_BY(mutex_) = 0;
};

}  // namespace

MemoryFileLoan::MemoryFileLoan(Bytes bytes) : path_(LentFiles::Shared().Add(bytes)) {}

MemoryFileLoan::~MemoryFileLoan() { LentFiles::Shared().Remove(path_); }

Source& MemorySource() { return LentFiles::Shared(); }

}  // namespace tensorkeep
