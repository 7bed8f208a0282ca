#pragma once

#include <napi.h>

#include "binding/buffer_pin.h"
#include "binding/external_buffer.h"
#include "device/device.h"

namespace tensorkeep::binding {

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
  std::shared_ptr<Memory> memory_;
  Napi::ObjectReference owner_;
  int64_t weight_ = 0;
  Napi::ObjectReference buffer_;
};

}  // namespace tensorkeep::binding
