#include "storage/service_store.h"

#include <map>

#include "base/mutex.h"
#include "codec/crc32c.h"
#include "system/service.h"

namespace tensorkeep {
namespace {

using std::chrono::milliseconds;

// A reply describes objects by three texts and two numbers each.
std::vector<ObjectInfo> ObjectsIn(ServiceReply& reply) {
  std::vector<ObjectInfo> objects(reply.numbers.size() / 2);
  for (size_t i = 0; i < objects.size(); ++i) {
    objects[i] = {.url = std::move(reply.texts.at(3 * i)),
                  .size = static_cast<uint64_t>(reply.numbers[2 * i]),
                  .etag = std::move(reply.texts.at(3 * i + 1)),
                  .age = milliseconds(static_cast<int64_t>(reply.numbers[2 * i + 1])),
                  .writer = std::move(reply.texts.at(3 * i + 2))};
  }
  return objects;
}

std::optional<ObjectInfo> ObjectIn(ServiceReply reply) {
  if (reply.numbers.empty()) return std::nullopt;
  return ObjectsIn(reply).at(0);
}

double ChecksumOf(Bytes bytes) { return Crc32c(bytes); }

// The service keeps no state, so any of the process's workers can take any request.
class ServiceStore : public ObjectStore {
 public:
  static ServiceStore& For(std::string_view scheme) {
    static auto* const mutex = new Mutex;
    static auto* const stores = new std::map<std::string, ServiceStore>;
    const MutexLock lock(*mutex);
    return (*stores)[std::string(scheme)];
  }

  void Configure(StoreSettings settings) {
    const MutexLock lock(mutex_);
    settings_ = std::move(settings);
  }

  size_t max_connections() {
    const MutexLock lock(mutex_);
    return settings_.max_connections;
  }

  std::optional<ObjectInfo> Head(const std::string& url) override {
    return ObjectIn(Call({"head", {url}}));
  }

  std::optional<ObjectInfo> Get(const std::string& url, uint64_t offset,
                                MutableBytes into) override {
    return ObjectIn(Call({"get", {url}, {static_cast<double>(offset)}, {}, into}));
  }

  PutResult Put(const std::string& url, Bytes bytes, const PutOptions& options) override {
    return Write({"put", {url}, {ChecksumOf(bytes)}, bytes}, options);
  }

  PutResult Copy(const std::string& from, uint64_t size, const std::string& to,
                 const PutOptions& options) override {
    return Write({"copy", {to, from}, {static_cast<double>(size)}}, options);
  }

  Page List(const std::string& prefix, bool shallow, const std::string& page) override {
    ServiceReply reply = Call({"list", {prefix, shallow ? "/" : "", page}});
    return {ObjectsIn(reply), reply.texts.back()};
  }

  void Delete(const std::string& url, const std::string& if_etag) override {
    Call({"delete", {url, if_etag}});
  }

  void DeleteReplaced(const std::string& url, const std::string& if_etag) override {
    Call({"deleteReplaced", {url, if_etag}});
  }

  std::string BeginUpload(const std::string& url) override {
    return Call({"beginUpload", {url}}).texts.at(0);
  }

  std::string UploadPart(const std::string& url, const std::string& upload, size_t part,
                         uint64_t offset, Bytes bytes, uint32_t crc32c) override {
    const std::vector<double> numbers = {static_cast<double>(crc32c), static_cast<double>(part),
                                         static_cast<double>(offset)};
    return Call({"uploadPart", {url, upload}, numbers, bytes}).texts.at(0);
  }

  bool FinishUpload(const std::string& url, const std::string& upload,
                    const std::vector<std::string>& receipts) override {
    ServiceRequest request{"finishUpload", {url, upload}};
    request.texts.insert(request.texts.end(), receipts.begin(), receipts.end());
    return Call(std::move(request)).numbers.at(0) != 0;
  }

  void AbortUploads(const std::string& url) override { Call({"abortUploads", {url}}); }

  milliseconds lease() override {
    const MutexLock lock(mutex_);
    return settings_.lease;
  }

 private:
  PutResult Write(ServiceRequest request, const PutOptions& options) {
    request.texts.push_back(options.writer);
    if (options.if_etag) request.texts.push_back(*options.if_etag);
    bool resent = false;
    const ServiceReply reply = Call(std::move(request), &resent);
    return {.written = reply.numbers.at(0) != 0, .repeated = resent || reply.numbers.at(1) != 0};
  }

  ServiceReply Call(ServiceRequest request, bool* resent = nullptr) {
    {
      const MutexLock lock(mutex_);
      request.texts.insert(request.texts.begin(), settings_.options);
    }
    // Small requests stay with one worker, which then is the only one to try out each bucket.
    request.any_worker = request.input.size() + request.output.size() >= kMiB;
    // A worker ends with the thread that started it, which need not be the one that is saving.
    constexpr int kMaxInterruptions = 8;
    for (int interruptions = 0;; ++interruptions) {
      ServiceOutcome outcome = service_.Await(request);
      if (!outcome.error) return std::move(outcome.reply);
      if (!outcome.interrupted || interruptions == kMaxInterruptions) throw Error(*outcome.error);
      if (resent != nullptr) *resent = true;
    }
  }

  Service& service_ = Service::Named("stores");
  Mutex mutex_;
  StoreSettings settings_ GUARDED_BY(mutex_);
};

}  // namespace

ObjectStore& StoreFor(std::string_view scheme) { return ServiceStore::For(scheme); }

void ConfigureStore(std::string_view scheme, StoreSettings settings) {
  ServiceStore::For(scheme).Configure(std::move(settings));
}

size_t MaxConnectionsOf(std::string_view scheme) {
  return ServiceStore::For(scheme).max_connections();
}

}  // namespace tensorkeep
