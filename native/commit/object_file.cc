#include "commit/object_file.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/mutex.h"
#include "codec/crc32c.h"
#include "commit/store_scratch.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep {
namespace {

constexpr size_t kMaxParts = 10'000;

class Download : public ReadOnlyFile {
 public:
  Download(ObjectStore& store, ObjectInfo info, std::string start)
      : store_(store), info_(std::move(info)), start_(std::move(start)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    if (offset >= info_.size || into.empty()) return 0;
    if (offset < start_.size())
      return start_.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
    into = into.first(std::min<uint64_t>(into.size(), info_.size - offset));
    // A reader that goes on past errors must not wait out a silent store for each of its ranges.
    if (const MutexLock lock(mutex_); std::chrono::steady_clock::now() < fails_until_)
      throw Error(*timeout_);
    try {
      const std::optional<ObjectInfo> now = store_.Get(info_.url, offset, into);
      if (now && now->etag == info_.etag) return into.size();
      throw Error(Code::kNotFound,
                  Concat(info_.url, " was replaced or removed while it was being read; try again"));
    } catch (const Error& error) {
      if (error.code() != Code::kTimeout) throw;
      const MutexLock lock(mutex_);
      timeout_ = error;
      fails_until_ = std::chrono::steady_clock::now() + std::chrono::seconds(1);
      throw;
    }
  }

  uint64_t size() const override { return info_.size; }

 private:
  ObjectStore& store_;
  const ObjectInfo info_;
  const std::string start_;
  Mutex mutex_;
  std::optional<Error> timeout_ GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point fails_until_ GUARDED_BY(mutex_);
};

class Upload : public File {
 public:
  Upload(ObjectStore& store, const std::string& path, std::function<bool()> is_awaited)
      : store_(store), path_(path), url_(ObjectOf(path)), is_awaited_(std::move(is_awaited)) {
    // The note comes first, so that whoever cleans up after the save finds the file.
    if (url_ != path_) store_.Put(path_, {}, {});
  }

  ~Upload() override {
    try {
      if (!closed_) Withdraw();
    } catch (const std::exception&) {
      return;  // Its note stays, for a later sweep.
    }
  }

  size_t ReadSome(uint64_t /*offset*/, MutableBytes /*into*/) override {
    throw Error(Code::kIo, Concat(url_, " is open for writing"));
  }

  size_t WriteSome(uint64_t offset, Bytes bytes) override {
    if (offset != size_)
      throw Error(Code::kUnsupported, Concat(url_, " can only be written from start to end"));
    if (filled_ == part_bytes_) SendPart();
    if (buffer_.size() < part_bytes_) {
      own_memory_ = Pages(part_bytes_);
      buffer_ = own_memory_.bytes();
      if (buffer_.empty()) throw std::bad_alloc();
    }
    bytes = bytes.first(std::min(bytes.size(), part_bytes_ - filled_));
    crc32c_ = CopyWithCrc32c(bytes, &buffer_[filled_], crc32c_);
    filled_ += bytes.size();
    size_ += bytes.size();
    return bytes.size();
  }

  void UseBuffer(MutableBytes buffer) override {
    buffer_ = buffer;
    part_bytes_ = std::max<size_t>(part_bytes_, RoundDown(buffer.size(), kMiB));
  }
  void ExpectAtMost(uint64_t bytes) override { part_bytes_ = PartBytesFor(bytes); }
  uint64_t size() const override { return 0; }

  void SyncAndClose() override {
    sent_ = true;
    if (upload_.empty()) {
      store_.Put(url_, buffer_.first(filled_), {});
    } else {
      SendPart();
      if (!store_.FinishUpload(url_, upload_, receipts_) &&
          HeadOrEmpty(store_, url_).size != size_) {
        throw Error(Code::kIo, Concat("the upload of ", url_, " was cancelled by someone else"));
      }
    }
    // The process that began the save may have cleaned up already, without this file.
    if (const auto scratch = StoreScratch::Of(path_); scratch && url_ != path_) {
      if (!(is_awaited_ && is_awaited_()) && !store_.Head(scratch->lock()))
        throw Error(Code::kIo, Concat("the save that ", url_, " belongs to has been given up"));
    }
    closed_ = true;
    own_memory_ = Pages();
  }

 private:
  void SendPart() {
    if (receipts_.size() == kMaxParts)
      throw Error(Code::kLimit, Concat(url_, " would have more than ", kMaxParts, " parts"));
    sent_ = true;
    if (upload_.empty()) {
      // No listing shows an unfinished upload, so an empty object stands for it in the scratch.
      if (url_ == path_ && StoreScratch::Of(path_)) store_.Put(path_, {}, {});
      upload_ = store_.BeginUpload(url_);
    }
    receipts_.push_back(store_.UploadPart(url_, upload_, receipts_.size() + 1, size_ - filled_,
                                          buffer_.first(filled_), crc32c_));
    filled_ = 0;
    crc32c_ = 0;
  }

  void Withdraw() {
    const std::optional<StoreScratch> scratch = StoreScratch::Of(path_);
    if (scratch && url_ != path_ && MayShareData(store_, *scratch)) return;  // Left to a sweep.
    if (sent_ && size_ >= kPartBytes) store_.AbortUploads(url_);
    if (url_ == path_) return;
    if (sent_) store_.Delete(url_, "");
    store_.Delete(path_, "");
  }

  ObjectStore& store_;
  const std::string path_;
  const std::string url_;
  const std::function<bool()> is_awaited_;
  size_t part_bytes_ = kPartBytes;
  Pages own_memory_;
  MutableBytes buffer_;
  size_t filled_ = 0;
  uint32_t crc32c_ = 0;  // The checksum of what is filled.
  uint64_t size_ = 0;
  std::string upload_;
  std::vector<std::string> receipts_;
  bool sent_ = false;
  bool closed_ = false;
};

class SpooledFile : public File {
 public:
  SpooledFile(std::unique_ptr<File> destination, const std::string& directory)
      : destination_(std::move(destination)),
        spool_(CreateSpillFile(LocalFileSystem(), directory)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    return spool_->ReadSome(offset, into);
  }

  size_t WriteSome(uint64_t offset, Bytes bytes) override {
    const size_t written = spool_->WriteSome(offset, bytes);
    const MutexLock lock(mutex_);
    end_ = std::max<uint64_t>(end_, offset + written);
    return written;
  }

  uint64_t size() const override { return 0; }

  void SyncAndClose() override {
    const MutexLock lock(mutex_);
    CopyDurably(*std::exchange(spool_, nullptr), end_, *destination_, "a temporary file");
  }

 private:
  const std::unique_ptr<File> destination_;
  std::unique_ptr<File> spool_;
  Mutex mutex_;
  uint64_t end_ GUARDED_BY(mutex_) = 0;
};

}  // namespace

size_t PartBytesFor(uint64_t most_bytes) {
  return std::max<size_t>(kPartBytes, RoundUp(DivideRoundingUp(most_bytes, kMaxParts), kMiB));
}

bool CopyToObject(ObjectStore& store, const std::string& from, uint64_t size,
                  const std::string& path) {
  if (ObjectOf(path) != path) store.Put(path, {}, {});  // The note, as for an upload.
  const ObjectStore::PutResult copy = store.Copy(ObjectOf(from), size, ObjectOf(path), {});
  // One that was sent again for lack of an answer finds its upload finished already.
  return copy.written || (copy.repeated && HeadOrEmpty(store, ObjectOf(path)).size == size);
}

std::unique_ptr<File> SpoolInFrontOf(std::unique_ptr<File> file, const std::string& directory) {
  return std::make_unique<SpooledFile>(std::move(file), directory);
}

std::unique_ptr<File> OpenObject(ObjectStore& store, const std::string& url, Caching caching) {
  std::string start(caching == Caching::kCached ? 64 * kKiB : 0, '\0');
  std::optional<ObjectInfo> info =
      start.empty() ? store.Head(url) : store.Get(url, 0, AsMutableBytes(start));
  if (!info) return nullptr;
  start.resize(std::min<uint64_t>(start.size(), info->size));
  start.shrink_to_fit();
  return std::make_unique<Download>(store, std::move(*info), std::move(start));
}

std::unique_ptr<File> CreateObject(ObjectStore& store, const std::string& path,
                                   std::function<bool()> is_awaited) {
  return std::make_unique<Upload>(store, path, std::move(is_awaited));
}

}  // namespace tensorkeep
