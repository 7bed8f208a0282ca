#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "device/cuda/cuda_device.h"
#include "more_api.h"

namespace tensorkeep::cuda {

inline const MoreApi& More() {
  static const MoreApi more = [] {
    MoreApi found;
#define TENSORKEEP_FIND(name, suffix, ...) \
  found.name =                             \
      reinterpret_cast<decltype(found.name)>(dlsym(Driver::Get().library, "cu" #name suffix));
    TENSORKEEP_MORE_CUDA_FUNCTIONS(TENSORKEEP_FIND)
#undef TENSORKEEP_FIND
    return found;
  }();
  return more;
}

inline void Expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("expected " + what);
}

inline void Succeed(Result result) {
  if (result != Result::kSuccess) throw std::runtime_error(Driver::Get().NameOf(result));
}

// Runs all of the work as the engine does, and waits for it.
inline void RunOnDevices(std::vector<DeviceWork> work) {
  const std::optional<Error> error =
      WaitForFence([&](const Fence& fence) { EnqueueAll(std::move(work), fence); });
  if (error) throw Error(*error);
}

// A device, and the driver as a framework would use it: with the primary context current.
struct GpuRig {
  explicit GpuRig(int ordinal) : context(ordinal), device(ordinal, nullptr) {
    Succeed(api.CtxPushCurrent(context.handle()));
  }

  ~GpuRig() {
    ContextHandle popped = nullptr;
    api.CtxPopCurrent(&popped);
  }

  const Api& api = Driver::Get().api;
  const Context context;
  CudaDevice device;
};

struct Check {
  const char* name;
  void (*run)(int ordinal);  // Throws unless it holds.
};

// What holds on any driver, real or not.
std::span<const Check> Checks();

}  // namespace tensorkeep::cuda
