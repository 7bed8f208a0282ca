#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"

// The seam to an object store. Each method is about one request, with its retries, so a test can
// fail any of them or let another writer in between. Objects are named by their URLs.
namespace tensorkeep {

struct ObjectInfo {
  std::string url;  // In a shallow listing, one that ends with a slash stands for all below it.
  uint64_t size = 0;
  std::string etag;                 // Equal contents may have equal ones.
  std::chrono::milliseconds age{};  // At least, by the store's own clock.
  std::string writer;               // What Put was given. Only Head is sure to tell it.
};

// Thread-safe. A failure is thrown, and never passed off as absence. A write that throws may have
// happened, or may still happen.
class ObjectStore {
 public:
  struct PutOptions {
    std::string writer;
    // Writes only if the object has this ETag; or with "", only if there is no object.
    std::optional<std::string> if_etag;
  };

  struct PutResult {
    bool written = false;
    // The request was sent again for lack of an answer, so what the condition met may be its own
    // effect.
    bool repeated = false;
  };

  struct Page {
    std::vector<ObjectInfo> objects;
    std::string next;  // Empty for the last.
  };

  virtual ~ObjectStore() = default;

  virtual std::optional<ObjectInfo> Head(const std::string& url) = 0;

  // Fills `into`, which is not empty, or as much of it as the object holds from `offset` on.
  virtual std::optional<ObjectInfo> Get(const std::string& url, uint64_t offset,
                                        MutableBytes into) = 0;
  virtual PutResult Put(const std::string& url, Bytes bytes, const PutOptions& options) = 0;
  // Copies an object of `size` bytes within the store, without fetching it. Not `written` if the
  // condition is unmet or the object is gone.
  virtual PutResult Copy(const std::string& from, uint64_t size, const std::string& to,
                         const PutOptions& options) = 0;

  virtual Page List(const std::string& prefix, bool shallow, const std::string& page) = 0;

  // With an ETag, a store that can do so leaves an object that has another. It may be absent.
  virtual void Delete(const std::string& url, const std::string& if_etag) = 0;
  // The same for a file of a checkpoint that was overwritten. A versioned bucket keeps its
  // versions, by which the owner undoes an overwrite, where Delete frees them.
  virtual void DeleteReplaced(const std::string& url, const std::string& if_etag) {
    Delete(url, if_etag);
  }

  // Parts count from 1, and each gives a receipt. The object appears when the upload is finished.
  // All parts but the last have a whole number of MiB.
  virtual std::string BeginUpload(const std::string& url) = 0;
  virtual std::string UploadPart(const std::string& url, const std::string& upload, size_t part,
                                 uint64_t offset, Bytes bytes, uint32_t crc32c) = 0;
  // False if the store knows no such upload, as when an earlier try has finished it.
  virtual bool FinishUpload(const std::string& url, const std::string& upload,
                            const std::vector<std::string>& receipts) = 0;
  // A store that cannot list its unfinished uploads leaves them to expire.
  virtual void AbortUploads(const std::string& url) = 0;

  // How long a writer may stay silent before others take it for dead.
  virtual std::chrono::milliseconds lease() = 0;
};

// Gives an object's description, which is empty if there is no such object.
inline ObjectInfo HeadOrEmpty(ObjectStore& store, const std::string& url) {
  return store.Head(url).value_or(ObjectInfo());
}

// Makes a call that limited access may forbid, and gives its error if the store refuses it.
std::optional<Error> RefusalOf(const std::function<void()>& call);

// All pages, or as many as it takes for `enough` to be true of an object.
std::vector<ObjectInfo> ListObjects(ObjectStore& store, const std::string& prefix, bool shallow,
                                    const std::function<bool(const ObjectInfo&)>& enough = nullptr);

// Whether two listings have the same URLs and ETags, in any order.
bool AreSameObjects(std::span<const ObjectInfo> a, std::span<const ObjectInfo> b);

// ParallelFor, for calls that mostly wait for a store's answer.
void SeveralAtOnce(size_t count, const std::function<void(size_t)>& work);

// Makes all the calls, and then throws the failure of the first in the list that has failed.
void AllAtOnce(const std::vector<std::function<void()>>& calls);

void DeleteObjects(ObjectStore& store, const std::vector<std::string>& urls);

}  // namespace tensorkeep
