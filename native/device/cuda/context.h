#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "device/cuda/api.h"

namespace tensorkeep::cuda {

struct Driver {
  // Loads and initialises the driver on the first call, for the life of the process. That makes
  // no context, and so takes no memory of a GPU.
  static const Driver& Get();

  // The result's name, such as "CUDA_ERROR_OUT_OF_MEMORY".
  std::string NameOf(Result result) const;

  void* library = nullptr;
  Api api;  // Complete if there are devices.
  size_t device_count = 0;
  std::string problem;  // Why a driver that is installed cannot be used, if so.
};

// Keeps a device's primary context, which is the one that CUDA's runtime and frameworks use.
// Thread-safe.
class Context {
 public:
  explicit Context(int ordinal);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  int ordinal() const { return ordinal_; }
  ContextHandle handle() const { return handle_; }
  size_t max_pitch() const { return static_cast<size_t>(max_pitch_); }

  // Calls a function of the driver in this context. The thread may be a framework's, so it is left
  // with the context that it had.
  template <typename Function, typename... Arguments>
  Result Try(Function Api::*function, Arguments... arguments) const {
    Result result = api_.CtxPushCurrent(handle_);
    if (result != Result::kSuccess) return result;
    // Otherwise a wait or an allocation would fail, and spoil a graph that any thread is capturing.
    CaptureMode mode = CaptureMode::kRelaxed;
    api_.ThreadExchangeStreamCaptureMode(&mode);
    result = (api_.*function)(arguments...);
    api_.ThreadExchangeStreamCaptureMode(&mode);
    ContextHandle popped = nullptr;
    api_.CtxPopCurrent(&popped);
    return result;
  }

  // Works as Try does, but throws Failure.
  template <typename Function, typename... Arguments>
  void Call(std::string_view action, Function Api::*function, Arguments... arguments) const {
    Check(action, Try(function, arguments...));
  }

  // "cuda:0 cannot <action> (CUDA_ERROR_...)", as kLimit or kIo.
  Error Failure(std::string_view action, Result result) const;

 private:
  void Check(std::string_view action, Result result) const;

  const Api& api_ = Driver::Get().api;
  const int ordinal_;
  int device_ = 0;
  int max_pitch_ = 0;
  ContextHandle handle_ = nullptr;
};

// The end of all that a stream had been given when this was made. It may be destroyed before that.
using Event = std::shared_ptr<OpaqueEvent>;

// The context must outlive it. A thread that waits for it sleeps rather than spins.
Event RecordEvent(const Context& context, StreamHandle stream);

// What `stream` is given from now on waits for all that `other` has been given so far.
void Follow(const Context& context, StreamHandle stream, StreamHandle other);

// A stream that is not tied to the legacy default stream, and so runs beside a framework's kernels.
// The context must outlive it.
using Stream = std::shared_ptr<OpaqueStream>;
Stream NewStream(const Context& context);

}  // namespace tensorkeep::cuda
