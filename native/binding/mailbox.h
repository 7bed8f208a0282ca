#pragma once

#include <napi.h>

#include <mutex>

namespace tensorkeep::binding {

// Lets any thread have a JavaScript function called with a number, without waiting for it.
// Post is thread-safe, and harmless after Close; the rest is for the JavaScript thread.
class Mailbox {
 public:
  explicit Mailbox(Napi::Function listener);

  void Post(uint32_t number);

  // Whether the event loop has to stay alive for it. At first it does not.
  void KeepAlive(Napi::Env env, bool keep);

  // Must be called before the environment goes away.
  void Close();

 private:
  std::mutex mutex_;
  napi_threadsafe_function function_ = nullptr;  // Null once closed. Guarded by mutex_.
};

}  // namespace tensorkeep::binding
