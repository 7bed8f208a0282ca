#pragma once

#include <napi.h>
#include <memory>
#include <optional>
#include <set>
#include "base/mutex.h"

namespace tensorkeep::binding {

// Lets any thread have a JavaScript function called with a number, without waiting for it. A number
// waits once however often it is posted, so nothing piles up while the event loop is away.
// Post is thread-safe, and harmless after Close; the rest is for the JavaScript thread.
class Mailbox {
 public:
  static std::shared_ptr<Mailbox> Open(Napi::Function listener);

  void Post(uint32_t number);
  void Withdraw(uint32_t number);

  // Whether the event loop has to stay alive for it. At first it does not.
  void KeepAlive(Napi::Env env, bool keep);

  // Must be called before the environment goes away.
  void Close();

 private:
  static void Deliver(napi_env env, napi_value listener, void* context, void* data);
  std::optional<uint32_t> TakeNext();
  void Ring() REQUIRES(mutex_);

  Mutex mutex_;
  napi_threadsafe_function function_ GUARDED_BY(mutex_) = nullptr;  // Null once closed.
  std::set<uint32_t> waiting_ GUARDED_BY(mutex_);
  uint32_t last_delivered_ GUARDED_BY(mutex_) = 0;
  bool has_rung_ GUARDED_BY(mutex_) = false;  // A call of Deliver is on its way.
};

}  // namespace tensorkeep::binding
