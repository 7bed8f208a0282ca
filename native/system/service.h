#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"
#include "base/mutex.h"

// How native threads use libraries that exist only in JavaScript, without the caller's thread: a
// worker thread serves requests under a name. lib/engine/service.ts starts such workers.
namespace tensorkeep {

struct ServiceRequest {
  std::string verb;
  std::vector<std::string> texts;  // UTF-8.
  std::vector<double> numbers;
  // Memory that the worker may read, or fill. It must stay valid until the outcome is known.
  Bytes input;
  MutableBytes output;
  // Whether it goes to the worker that has the fewest requests, for a service that keeps no state.
  bool any_worker = false;
};

struct ServiceReply {
  std::vector<std::string> texts;
  std::vector<double> numbers;
};

struct ServiceOutcome {
  ServiceReply reply;
  std::optional<Error> error;
  // The error is that the worker ended while it had the request, which it may have carried out.
  bool interrupted = false;
};

// Thread-safe. Of several workers under one name, the one that has been expected longest serves,
// unless a request is for any.
class Service {
 public:
  using Done = std::function<void(ServiceOutcome)>;

  // Never destroyed.
  static Service& Named(const std::string& name);

  // Calls `done` once, on any thread and with no lock held, perhaps before this returns. It must
  // neither block nor throw. A request waits for a worker that is starting, and fails if there is
  // none. How long one may take from then on is for the worker to limit.
  // Returns the request's number.
  uint32_t Send(ServiceRequest request, Done done);

  // Both block, so the service's own worker must not use them. Call throws the error. The worker
  // is told if the work of this thread's AbortScope is aborted meanwhile.
  ServiceOutcome Await(ServiceRequest request);
  ServiceReply Call(ServiceRequest request);

  // The rest is for the binding.

  // Announces a worker and returns its number. It is retired unless it attaches within a minute.
  uint32_t Expect();

  // `notify` is given the number of each request for the worker, under the service's lock, and
  // again if the request is aborted. False if the worker has been retired.
  bool Attach(uint32_t worker, std::function<void(uint32_t)> notify);

  // Fails the requests that it has taken, and passes the others on. Harmless the second time.
  // A request whose memory is lent fails only with a call that says that the thread `has_ended`.
  void Retire(uint32_t worker, const Error& why, bool has_ended = false);
  bool Has(uint32_t worker);

  // Null once the request has ended. Its memory is reached only through Use and Lend.
  std::shared_ptr<const ServiceRequest> Take(uint32_t worker, uint32_t request);

  // Keeps the request from ending during `use`. False if it has ended.
  bool Use(uint32_t request, const std::function<void(const ServiceRequest&)>& use);
  // Keeps the request's memory valid until it is answered or its worker's thread has ended. Null if
  // the request has ended.
  std::shared_ptr<const ServiceRequest> Lend(uint32_t request);
  bool IsAborted(uint32_t request);
  void Answer(uint32_t request, ServiceOutcome outcome);

 private:
  struct Pending {
    std::shared_ptr<const ServiceRequest> request;
    Done done;
    uint32_t worker = 0;  // The worker that has been told of the request, if any.
    bool taken = false;
    bool lent = false;
    bool aborted = false;
  };

  explicit Service(const std::string& name);

  void Abort(uint32_t request);

  // Tells a worker of the request, if one is attached.
  void Offer(uint32_t number, Pending& pending) REQUIRES(mutex_);

  Mutex mutex_;
  std::condition_variable workers_changed_;
  std::map<uint32_t, std::function<void(uint32_t)>> workers_
      GUARDED_BY(mutex_);  // Empty functions until they attach.
  std::map<uint32_t, Pending> pending_ GUARDED_BY(mutex_);
  uint32_t last_worker_ GUARDED_BY(mutex_) = 0;
  uint32_t last_request_ GUARDED_BY(mutex_) = 0;
  Error why_none_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
