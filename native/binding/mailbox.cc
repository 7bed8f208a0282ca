#include "binding/mailbox.h"

#include <utility>
#include "base/error.h"

namespace tensorkeep::binding {

std::shared_ptr<Mailbox> Mailbox::Open(Napi::Function listener) {
  const Napi::Env env = listener.Env();
  auto mailbox = std::make_shared<Mailbox>();
  auto* const kept = new std::shared_ptr(mailbox);  // For as long as Node may call Deliver.
  const auto finalize = [](auto /*env*/, void* data, void* /*hint*/) {
    delete static_cast<std::shared_ptr<Mailbox>*>(data);
  };
  const MutexLock lock(mailbox->mutex_);
  if (napi_create_threadsafe_function(env, listener, nullptr, Napi::String::New(env, "tensorkeep"),
                                      /*max_queue_size=*/0, /*initial_thread_count=*/1, kept,
                                      finalize, mailbox.get(), Deliver,
                                      &mailbox->function_) != napi_ok) {
    delete kept;
    throw Error(Code::kIo, "cannot attach to the event loop");
  }
  napi_unref_threadsafe_function(env, mailbox->function_);
  return mailbox;
}

void Mailbox::Post(uint32_t number) {
  const MutexLock lock(mutex_);
  waiting_.insert(number);
  Ring();
}

void Mailbox::Withdraw(uint32_t number) {
  const MutexLock lock(mutex_);
  waiting_.erase(number);
}

void Mailbox::Ring() {
  if (function_ == nullptr || waiting_.empty() || std::exchange(has_rung_, true)) return;
  if (napi_call_threadsafe_function(function_, nullptr, napi_tsfn_nonblocking) == napi_closing)
    function_ = nullptr;
}

// Goes round, so that a number that is posted again and again starves no other.
std::optional<uint32_t> Mailbox::TakeNext() {
  const MutexLock lock(mutex_);
  has_rung_ = false;
  if (waiting_.empty()) return std::nullopt;
  const auto next = waiting_.upper_bound(last_delivered_);
  last_delivered_ = waiting_.extract(next == waiting_.end() ? waiting_.begin() : next).value();
  Ring();
  return last_delivered_;
}

// Plain Node-API calls: in a worker that is being terminated they fail, and that is to be ignored.
void Mailbox::Deliver(napi_env env, napi_value listener, void* context, void* /*data*/) {
  if (env == nullptr) return;
  const std::optional<uint32_t> next = static_cast<Mailbox*>(context)->TakeNext();
  napi_value number = nullptr;
  if (next && napi_create_uint32(env, *next, &number) == napi_ok)
    napi_call_function(env, number, listener, 1, &number, nullptr);
}

void Mailbox::KeepAlive(Napi::Env env, bool keep) {
  const MutexLock lock(mutex_);
  if (function_ == nullptr) return;
  (keep ? napi_ref_threadsafe_function : napi_unref_threadsafe_function)(env, function_);
}

void Mailbox::Close() {
  // Node frees the function when it takes the environment down.
  const MutexLock lock(mutex_);
  function_ = nullptr;
}

}  // namespace tensorkeep::binding
