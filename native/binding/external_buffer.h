#pragma once

#include <napi.h>

#include <span>

#include "device/device.h"

namespace tensorkeep::binding {

// Memory whose buffer Node finalized, as it took the environment down, while the engine still used
// it. It is freed with the environment, after the engine has let go.
using FinalizedMemory = std::vector<std::shared_ptr<void>>;

// An ExternalBuffer keeps native memory alive for the ArrayBuffer over it, which owns this until it
// is collected or detached. Used only on that environment's thread.
class ExternalBuffer {
 public:
  // Throws if the runtime forbids them, as Electron's V8 sandbox does.
  static void CheckIsAllowed(Napi::Env env, std::string_view advice);

  // Returns the ArrayBuffer.
  static Napi::Object New(Napi::Env env, std::shared_ptr<Memory> memory,
                          std::shared_ptr<FinalizedMemory> finalized);

  // Returns an array of them, with `undefined` for each null or empty memory.
  static Napi::Array NewAll(Napi::Env env, std::span<const std::shared_ptr<Memory>> memories,
                            const std::shared_ptr<FinalizedMemory>& finalized);

  // Detaches a buffer that New has made, so that no view of it can reach the memory any more.
  static void Revoke(Napi::Object buffer);

 private:
  std::shared_ptr<Memory> memory_;
  std::weak_ptr<void> store_;
  std::shared_ptr<FinalizedMemory> finalized_;
};

}  // namespace tensorkeep::binding
