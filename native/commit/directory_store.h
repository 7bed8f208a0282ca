#pragma once

#include <map>

#include "base/error.h"
#include "base/mutex.h"
#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// Shows the files below one directory as the objects of a store, so that the store's protocol can
// commit there. A URL is a path. Like a store's, each write is atomic, and durable when it returns.
//
// Whoever writes through it holds the directory's commit lock. So no rival comes between the test
// of a condition and the write, and a lease that this instance has not written is a dead save's.
class DirectoryStore : public ObjectStore {
 public:
  DirectoryStore(FileSystem& disk, std::string root) : disk_(disk), root_(std::move(root)) {}

  // The files below a directory that count as objects, as paths relative to it.
  static std::vector<std::string> FilesBelow(FileSystem& disk, const std::string& directory);

  // Makes an object of a durable file, which may be gone afterwards. Not atomic.
  void Import(const std::string& file, const std::string& url);

  // Makes durable what a killed process has done, before anything is done because of that.
  void SyncAll();

  // Removes empty directories, and this class's own files. Call it when no save has a scratch left.
  void Tidy();

  std::optional<ObjectInfo> Head(const std::string& url) override;
  std::optional<ObjectInfo> Get(const std::string& url, uint64_t offset,
                                MutableBytes into) override;
  PutResult Put(const std::string& url, Bytes bytes, const PutOptions& options) override;
  PutResult Copy(const std::string& from, uint64_t size, const std::string& to,
                 const PutOptions& options) override;
  Page List(const std::string& prefix, bool shallow, const std::string& page) override;
  void Delete(const std::string& url, const std::string& if_etag) override;
  std::chrono::milliseconds lease() override;

  // Large files come by Import.
  std::string BeginUpload(const std::string& url) override;
  std::string UploadPart(const std::string& url, const std::string& upload, size_t part,
                         uint64_t offset, Bytes bytes, uint32_t crc32c) override;
  bool FinishUpload(const std::string& url, const std::string& upload,
                    const std::vector<std::string>& receipts) override;
  void AbortUploads(const std::string& /*url*/) override {}

 private:
  using Fill = std::function<void(File&)>;

  std::optional<ObjectInfo> Describe(const std::string& url);
  bool Meets(const std::string& url, const std::optional<std::string>& if_etag);
  void Replace(const std::string& url, const std::string& writer, const Fill& fill);
  void RecordWriter(const std::string& url, const std::string& writer, Bytes contents);
  std::string WriterOf(const std::string& url);

  FileSystem& disk_;
  const std::string root_;
  Mutex mutex_;
  // The writer of each object that this has written.
  std::map<std::string, std::string> writers_ GUARDED_BY(mutex_);
  // After it, a file that can be seen may not be durable, so Head vouches for none.
  std::optional<Error> failed_sync_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
