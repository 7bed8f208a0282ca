#pragma once

#include <napi.h>

#include "binding/buffer_pin.h"
#include "device/device.h"

namespace tensorkeep::binding {

// Memory whose buffer Node finalized, as it took the environment down, while the engine still used
// it. It is freed with the environment, after the engine has let go.
using FinalizedMemory = std::vector<std::shared_ptr<void>>;

// Device memory as one JavaScript environment holds it. Used only on that environment's thread.
class DeviceMemory {
 public:
  explicit DeviceMemory(std::shared_ptr<Memory> memory) : memory_(std::move(memory)) {}

  // A framework's memory, which may go away with `owner`. This alone does not keep that alive.
  DeviceMemory(std::shared_ptr<Memory> memory, Napi::Object owner)
      : memory_(std::move(memory)), owner_(Napi::Weak(owner)) {}

  const std::shared_ptr<Memory>& memory() const { return memory_; }

  // Keeps the owner from being collected. Empty if there is none.
  BufferPin PinOwner() const;

  // An ArrayBuffer over the memory itself, which keeps that alive. Call it once at most.
  Napi::Value NewBuffer(Napi::Env env, std::shared_ptr<FinalizedMemory> finalized);

  // Tells the garbage collector what it costs to leave the owner uncollected, until Close.
  void WeighOnCollector(Napi::Env env);

  // With `revoke`, detaches the buffer, so that no view of it can reach the memory any more.
  void Close(Napi::Env env, bool revoke);

 private:
  // What a buffer keeps alive until it is finalized.
  struct KeepAlive {
    std::shared_ptr<void> kept;
    std::weak_ptr<void> store;
    std::shared_ptr<FinalizedMemory> finalized;
  };
  using Holder = std::shared_ptr<KeepAlive>;

  std::shared_ptr<Memory> memory_;
  Napi::ObjectReference owner_;
  int64_t weight_ = 0;
  Napi::Reference<Napi::Value> buffer_;
  Holder keep_alive_;  // The buffer's finalizer has the other reference to this.
};

}  // namespace tensorkeep::binding
