#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "commit/repository.h"

namespace tensorkeep {

// A test double for the contents of an object store, as weak as a real one may be: an ETag is a
// hash of the contents, a delete ignores its condition, and a listing has short pages.
struct SimulatedBucket {
  struct Object {
    std::string bytes;
    std::string writer;
    int written_at = 0;

    bool operator==(const Object&) const = default;
  };

  SimulatedBucket() = default;
  SimulatedBucket(const SimulatedBucket& other)
      : objects(other.objects),
        uploads(other.uploads),
        now(other.now),
        page_size(other.page_size) {}

  // Lets every lease lapse.
  void PassTime() {
    const std::lock_guard lock(mutex);
    ++now;
  }

  std::mutex mutex;  // Guards all below, while there are clients at work.
  std::map<std::string, Object> objects;
  std::map<std::string, std::string> uploads;  // By URL.
  int now = 0;
  size_t page_size = 12;
};

// One process's connection to such a bucket.
class SimulatedStore : public ObjectStore {
 public:
  enum class Fate {
    kServed,
    kRefused,
    kUnanswered,  // Carried out, and then it fails.
    kRepeated,    // Carried out, and then sent again.
  };

  explicit SimulatedStore(SimulatedBucket& bucket) : bucket_(bucket) {}

  std::optional<ObjectInfo> Head(const std::string& url) override;
  std::optional<ObjectInfo> Get(const std::string& url, uint64_t offset,
                                MutableBytes into) override;
  PutResult Put(const std::string& url, Bytes bytes, const PutOptions& options) override;
  PutResult Copy(const std::string& from, uint64_t size, const std::string& to,
                 const PutOptions& options) override;
  Page List(const std::string& prefix, bool shallow, const std::string& page) override;
  void Delete(const std::string& url, const std::string& if_etag) override;
  std::string BeginUpload(const std::string& url) override;
  std::string UploadPart(const std::string& url, const std::string& upload, size_t part,
                         uint64_t offset, Bytes bytes, uint32_t crc32c) override;
  bool FinishUpload(const std::string& url, const std::string& upload,
                    const std::vector<std::string>& receipts) override;
  void AbortUploads(const std::string& url) override;
  std::chrono::milliseconds lease() override { return std::chrono::minutes(59); }

  // Asked before each request, with its number from 0, while the bucket is free for others.
  std::function<Fate(size_t)> fate;
  // Called between a request and its repetition.
  std::function<void()> before_repeat;
  std::atomic<size_t> requests = 0;
  const std::unique_ptr<Repository> repository = NewStoreRepository(*this);

 private:
  // True if it was repeated.
  bool Request(const std::function<void()>& effect);
  std::optional<ObjectInfo> InfoOf(const std::string& url) const;

  SimulatedBucket& bucket_;
};

// The fates of a process that makes so many requests and no more.
std::function<SimulatedStore::Fate(size_t)> DieAt(size_t request);

struct Traffic {
  size_t requests = 0;
  size_t round_trips = 0;  // In a row.
};

// Holds the requests of `work` back until no more come, serves those together, and counts such
// rounds. A thread that is slow to send can only add to them. So while there are more than
// `expected`, it calls `work` again and waits for longer.
Traffic MeasureTraffic(SimulatedStore& store, size_t expected, const std::function<void()>& work);

// Calls `attempt` with 0, 1, ... until it makes no more requests than that.
void ForEachRequest(const std::function<size_t(size_t)>& attempt, size_t stride = 1);

}  // namespace tensorkeep
