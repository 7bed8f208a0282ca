#include "binding/mailbox.h"

#include "base/error.h"

namespace tensorkeep::binding {
namespace {

// Plain Node-API calls: in a worker that is being terminated they fail, and that is to be ignored.
void Deliver(napi_env env, napi_value listener, void* /*context*/, void* data) {
  napi_value number = nullptr;
  if (env == nullptr) return;
  if (napi_create_uint32(env, static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data)), &number) ==
      napi_ok) {
    napi_call_function(env, number, listener, 1, &number, nullptr);
  }
}

}  // namespace

Mailbox::Mailbox(Napi::Function listener) {
  const Napi::Env env = listener.Env();
  if (napi_create_threadsafe_function(env, listener, nullptr, Napi::String::New(env, "tensorkeep"),
                                      /*max_queue_size=*/0, /*initial_thread_count=*/1, nullptr,
                                      nullptr, nullptr, Deliver, &function_) != napi_ok) {
    throw Error(Code::kIo, "cannot attach to the event loop");
  }
  KeepAlive(env, false);
}

void Mailbox::Post(uint32_t number) {
  const std::lock_guard lock(mutex_);
  if (function_ == nullptr) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the pointer only carries the number.
  void* const data = reinterpret_cast<void*>(uintptr_t{number});
  if (napi_call_threadsafe_function(function_, data, napi_tsfn_nonblocking) == napi_closing) {
    function_ = nullptr;
  }
}

void Mailbox::KeepAlive(Napi::Env env, bool keep) {
  const std::lock_guard lock(mutex_);
  if (function_ == nullptr) return;
  (keep ? napi_ref_threadsafe_function : napi_unref_threadsafe_function)(env, function_);
}

void Mailbox::Close() {
  // Node frees the function when it takes the environment down.
  const std::lock_guard lock(mutex_);
  function_ = nullptr;
}

}  // namespace tensorkeep::binding
