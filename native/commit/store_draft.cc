#include "commit/store_draft.h"

#include <utility>

#include "commit/object_file.h"
#include "commit/store_scratch.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// A draft's memory is outside the budget.
constexpr size_t kMaxDraftBytes = 4 * kMiB;
constexpr size_t kMaxDraftDataBytes = 256 * kKiB;

}  // namespace

class Draft::DraftFile : public File {
 public:
  DraftFile(std::shared_ptr<Draft> draft, std::string path, size_t limit)
      : draft_(std::move(draft)), path_(std::move(path)), limit_(limit) {}

  size_t ReadSome(uint64_t /*offset*/, MutableBytes /*into*/) override {
    throw Error(Code::kIo, Concat(path_, " is open for writing"));
  }

  size_t WriteSome(uint64_t offset, Bytes bytes) override {
    if (upload_ || offset != contents_.size() || offset + bytes.size() > limit_)
      return Spill().WriteSome(offset, bytes);
    contents_ += AsText(bytes);
    return bytes.size();
  }

  void UseBuffer(MutableBytes buffer) override { buffer_ = buffer; }
  void ExpectAtMost(uint64_t bytes) override { most_bytes_ = bytes; }
  uint64_t size() const override { return 0; }

  void SyncAndClose() override {
    if (upload_ || !draft_->TryToKeep(path_, contents_)) Spill().SyncAndClose();
  }

 private:
  File& Spill() {
    if (upload_) return *upload_;
    upload_ = draft_->StartUpload(path_);
    upload_->ExpectAtMost(most_bytes_);
    upload_->UseBuffer(buffer_);
    WriteAll(*upload_, 0, AsBytes(std::exchange(contents_, {})));
    return *upload_;
  }

  const std::shared_ptr<Draft> draft_;
  const std::string path_;
  const size_t limit_;
  std::string contents_;
  MutableBytes buffer_;
  uint64_t most_bytes_ = 0;
  std::unique_ptr<File> upload_;
};

std::unique_ptr<File> Draft::Create(const std::string& path) {
  const size_t limit = HasUniqueName(path) ? kMaxDraftDataBytes : kMaxDraftBytes;
  return std::make_unique<DraftFile>(shared_from_this(), path, limit);
}

std::unique_ptr<File> Draft::StartUpload(const std::string& path) {
  // A fenced save that fails sweeps its whole prefix, and so finds a file that has lost its note.
  return CreateObject(store_, path, [self = shared_from_this()] {
    const MutexLock lock(self->mutex_);
    return self->is_fenced_ && !self->is_closed_;
  });
}

bool Draft::TryToKeep(const std::string& path, std::string& contents) {
  // A step looks up the ETags of its data files as it commits, for the next step to check.
  if (is_fenced_ && HasUniqueName(path) && !path.ends_with(kIndexSuffix)) return false;
  const MutexLock lock(mutex_);
  const bool fits = bytes_ + contents.size() <= kMaxDraftBytes;
  if (is_closed_ || (!fits && path != JoinPath(directory_, kSealFile))) return false;
  bytes_ += contents.size();
  files_[path] = std::move(contents);
  return true;
}

void Draft::Send(const std::string& path) {
  MutexLock lock(mutex_);
  const auto kept = files_.extract(path);
  lock.Unlock();
  if (kept) WriteAndClose(*StartUpload(path), AsBytes(kept.mapped()));
}

bool Draft::Remove(const std::string& path) {
  const MutexLock lock(mutex_);
  return files_.erase(path) > 0;
}

Draft::Files Draft::Close() {
  const MutexLock lock(mutex_);
  is_closed_ = true;
  return std::exchange(files_, {});
}

std::shared_ptr<Draft> Drafts::Add(const std::string& directory, bool is_fenced) {
  auto draft = std::make_shared<Draft>(store_, directory, is_fenced);
  const MutexLock lock(mutex_);
  std::erase_if(drafts_, [](const auto& entry) { return entry.second.expired(); });
  drafts_[directory] = draft;
  return draft;
}

std::shared_ptr<Draft> Drafts::Find(const std::string& path) {
  const std::optional<StoreScratch> save = StoreScratch::Of(path);
  if (!save) return nullptr;
  const MutexLock lock(mutex_);
  const auto found = drafts_.find(save->directory());
  return found == drafts_.end() ? nullptr : found->second.lock();
}

}  // namespace tensorkeep
