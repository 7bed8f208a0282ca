#include "system/service.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "base/mutex.h"
#include "system/abort_scope.h"
#include "system/thread.h"

namespace tensorkeep {

Service& Service::Named(const std::string& name) {
  // Threads may use these while the process exits.
  static auto* const mutex = new Mutex;
  static auto* const services = new std::map<std::string, Service*>;
  const MutexLock lock(*mutex);
  Service*& service = (*services)[name];
  if (service == nullptr) service = new Service(name);
  return *service;
}

Service::Service(const std::string& name)
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is kept for later.
    : why_none_(Code::kIo, Concat("no worker thread has been started for ", name)) {}

uint32_t Service::Send(ServiceRequest request, Done done) {
  MutexLock lock(mutex_);
  if (workers_.empty()) {
    ServiceOutcome outcome{.error = why_none_};
    lock.Unlock();
    done(std::move(outcome));
    return 0;
  }
  while (pending_.contains(++last_request_)) {  // After four billion, the numbers come round again.
  }
  Pending pending{std::make_shared<const ServiceRequest>(std::move(request)), std::move(done)};
  Offer(last_request_, pending_.emplace(last_request_, std::move(pending)).first->second);
  return last_request_;
}

ServiceOutcome Service::Await(ServiceRequest request) {
  const auto promise = std::make_shared<std::promise<ServiceOutcome>>();
  std::future<ServiceOutcome> future = promise->get_future();
  const uint32_t number = Send(std::move(request), [promise](ServiceOutcome outcome) {
    promise->set_value(std::move(outcome));
  });
  if (const AbortScope::Flag* const aborted = AbortScope::Current()) {
    constexpr std::chrono::milliseconds kPoll(100);
    while (!*aborted && future.wait_for(kPoll) == std::future_status::timeout) {
    }
    if (*aborted) Abort(number);
  }
  return future.get();
}

void Service::Abort(uint32_t request) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(request);
  if (found == pending_.end()) return;
  found->second.aborted = true;
  const auto worker = workers_.find(found->second.worker);
  if (found->second.taken && worker != workers_.end()) worker->second(request);
}

ServiceReply Service::Call(ServiceRequest request) {
  ServiceOutcome outcome = Await(std::move(request));
  if (outcome.error) throw Error(*outcome.error);
  return std::move(outcome.reply);
}

void Service::Offer(uint32_t number, Pending& pending) {
  pending.worker = 0;
  const auto load_of = [&](uint32_t worker) REQUIRES(mutex_) {
    return std::ranges::count_if(pending_,
                                 [&](const auto& other) { return other.second.worker == worker; });
  };
  uint32_t chosen = 0;
  for (const auto& [worker, notify] : workers_) {
    if (!notify) continue;
    if (chosen == 0 || (pending.request->any_worker && load_of(worker) < load_of(chosen)))
      chosen = worker;
  }
  pending.worker = chosen;
  if (chosen != 0) workers_.at(chosen)(number);
}

uint32_t Service::Expect() {
  const MutexLock lock(mutex_);
  const uint32_t worker = ++last_worker_;
  // A worker that fails to start says so only on its parent's event loop, which may be blocked.
  StartThread({"tensorkeep-wait"}, [this, worker] {
    MutexLock waiting(mutex_);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (workers_.contains(worker) && !workers_.at(worker)) {
      if (waiting.WaitUntil(workers_changed_, deadline)) continue;
      waiting.Unlock();
      return Retire(worker, {Code::kTimeout, "a worker thread did not start within a minute"});
    }
  }).detach();
  workers_.emplace(worker, nullptr);
  return worker;
}

bool Service::Attach(uint32_t worker, std::function<void(uint32_t)> notify) {
  const MutexLock lock(mutex_);
  if (!workers_.contains(worker)) return false;
  workers_[worker] = std::move(notify);
  workers_changed_.notify_all();
  for (auto& [number, pending] : pending_) {
    if (pending.worker == 0) Offer(number, pending);
  }
  return true;
}

void Service::Retire(uint32_t worker, const Error& why, bool has_ended) {
  std::vector<Pending> failed;
  {
    const MutexLock lock(mutex_);
    if (workers_.erase(worker) > 0) why_none_ = why;
    workers_changed_.notify_all();
    for (auto next = pending_.begin(); next != pending_.end();) {
      auto& [number, pending] = *next;
      const bool is_own = pending.worker == worker;
      if (pending.lent ? is_own && has_ended : workers_.empty() || (is_own && pending.taken)) {
        failed.push_back(std::move(pending));
        next = pending_.erase(next);
        continue;
      }
      if (is_own && !pending.lent) Offer(number, pending);
      ++next;
    }
  }
  for (const Pending& pending : failed) pending.done({.error = why, .interrupted = pending.taken});
}

bool Service::Has(uint32_t worker) {
  const MutexLock lock(mutex_);
  return workers_.contains(worker);
}

std::shared_ptr<const ServiceRequest> Service::Take(uint32_t worker, uint32_t request) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(request);
  if (found == pending_.end() || found->second.worker != worker) return nullptr;
  found->second.taken = true;
  return found->second.request;
}

bool Service::Use(uint32_t request, const std::function<void(const ServiceRequest&)>& use) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(request);
  if (found != pending_.end()) use(*found->second.request);
  return found != pending_.end();
}

std::shared_ptr<const ServiceRequest> Service::Lend(uint32_t request) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(request);
  if (found == pending_.end()) return nullptr;
  found->second.lent = true;
  return found->second.request;
}

bool Service::IsAborted(uint32_t request) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(request);
  return found != pending_.end() && found->second.aborted;
}

void Service::Answer(uint32_t request, ServiceOutcome outcome) {
  MutexLock lock(mutex_);
  const auto answered = pending_.extract(request);
  lock.Unlock();
  if (!answered.empty()) answered.mapped().done(std::move(outcome));
}

}  // namespace tensorkeep
