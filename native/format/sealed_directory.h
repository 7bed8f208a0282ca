#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "format/seal.h"
#include "storage/source.h"

namespace tensorkeep {

// The syncs of a directory that is hidden until it is committed. Their order does not matter, so
// they are put off, and then made all at once. Thread-safe.
class PendingSyncs {
 public:
  ~PendingSyncs() { Drop(); }

  // A sync keeps its file open. So it is made at once if the process has many pending already.
  void Add(std::function<void()> sync) {
    constexpr size_t kMostInProcess = 64;
    if (++in_process_ > kMostInProcess) {
      --in_process_;
      return sync();
    }
    const MutexLock lock(mutex_);
    syncs_.push_back(std::move(sync));
  }

  // Makes syncs until none is left. Call it on as many threads as are to wait side by side.
  void Drain() {
    while (const std::function<void()> sync = TakeNext()) {
      const std::shared_ptr<void> counted(nullptr, [](void*) { --in_process_; });
      sync();
    }
  }

  size_t size() {
    const MutexLock lock(mutex_);
    return syncs_.size();
  }

  // Closes the files without a sync.
  void Drop() {
    while (TakeNext()) --in_process_;
  }

 private:
  std::function<void()> TakeNext() {
    const MutexLock lock(mutex_);
    if (syncs_.empty()) return nullptr;
    std::function<void()> sync = std::move(syncs_.front());
    syncs_.pop_front();
    return sync;
  }

  static inline std::atomic<size_t> in_process_ = 0;

  Mutex mutex_;
  std::deque<std::function<void()>> syncs_ GUARDED_BY(mutex_);
};

// A metadata file whose text the caller supplies.
struct Document {
  std::string name;
  std::string text;
  // Where the text has 19 digits to be replaced by the time of the commit, in nanoseconds.
  std::optional<size_t> timestamp_at;
  // Makes the text that comes before `text`, on the thread that writes the file. It may be null.
  std::function<std::string()> make_start;
};

uint64_t NowNs();

// An empty directory that is being filled, and ends with a seal over its files. Thread-safe.
class SealedDirectory {
 public:
  // With `syncs`, which must outlive this, a disk's syncs are left to those.
  SealedDirectory(Sink& sink, std::string path, PendingSyncs* syncs = nullptr)
      : sink_(sink), path_(std::move(path)), syncs_(sink.uploads_on_close() ? nullptr : syncs) {}

  // Where a file goes. Makes the directories that its name starts with.
  std::string Prepare(std::string_view name);

  const std::string& path() const { return path_; }

  void Write(std::string_view name, std::string_view contents);
  void Write(const Document& document);
  void Write(std::span<const Document> documents);  // Side by side, where a write is a round trip.

  // Syncs and closes a file in the directory.
  void Close(std::shared_ptr<File> file);

  // Has the seal list a file that was made in another way.
  void Record(SealedFile file);

  // Comes last. Syncs the directories, and returns the size of its files.
  uint64_t Seal();

 private:
  void Sync(std::function<void()> sync);
  void WriteFile(const std::string& path, std::string_view contents);

  Sink& sink_;
  const std::string path_;
  PendingSyncs* const syncs_;
  Mutex mutex_;
  std::vector<SealedFile> files_ GUARDED_BY(mutex_);
  std::vector<std::string> subdirectories_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
