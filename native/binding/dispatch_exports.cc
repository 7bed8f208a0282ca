#include "base/mutex.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "binding/external_buffer.h"
#include "scheduler/device_job.h"
#include "system/thread.h"

namespace tensorkeep::binding {
namespace {

// The turns on devices, each with the memory that goes with it, by a token that any thread may use.
class Turns {
 public:
  struct Turn {
    std::shared_ptr<Job> job;
    std::vector<std::shared_ptr<Memory>> memories;
  };

  static Turns& Shared() {
    static auto* const turns = new Turns;
    return *turns;
  }

  size_t Add(Turn turn) {
    const MutexLock lock(mutex_);
    turns_.emplace(++last_, std::move(turn));
    return last_;
  }

  Turn At(size_t token) {
    const MutexLock lock(mutex_);
    if (!turns_.contains(token)) throw Error(Code::kAborted, "the call was given up");
    return turns_.at(token);
  }

  // Harmless the second time.
  void End(size_t token) {
    MutexLock lock(mutex_);
    const auto ended = turns_.extract(token);
    lock.Unlock();
    if (ended.empty()) return;
    ended.mapped().memories.clear();  // They are free by the time anyone hears of the end.
    SharedEngine().OpenGate(*ended.mapped().job);
  }

 private:
  Mutex mutex_;
  std::map<size_t, Turn> turns_ GUARDED_BY(mutex_);
  size_t last_ GUARDED_BY(mutex_) = 0;
};

Napi::Value ReserveTurn(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  Operation operation{NewDeviceTurn(ToDevice(info[0]), ToThreadId(info[2]))};
  const auto hold = [&](Napi::Value handle) {
    const DeviceMemory& held = MemoryAt(handle);
    if (BufferPin owner = held.PinOwner()) operation.owners.push_back(std::move(owner));
    return held.memory();
  };
  const size_t token = Turns::Shared().Add({operation.job, ToVector(info[1], hold)});
  operation.on_detach = [token] { Turns::Shared().End(token); };
  Napi::Object object = Napi::Object::New(env);
  object["token"] = FromSize(env, token);
  object["handle"] = Client::Of(env).Start(env, std::move(operation));
  return object;
}

Napi::Value AwaitTurn(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  KeepThisThreadOn(ToSizes(info[1]));
  const Turns::Turn turn = Turns::Shared().At(ToSize(info[0]));
  if (!SharedEngine().WaitForDeviceTurn(*turn.job, Client::Of(env).WaiterFor(info[2]))) return {};
  return ExternalBuffer::NewAll(env, turn.memories, Client::Of(env).finalized);
}

Napi::Value EndTurn(const Napi::CallbackInfo& info) {
  if (info[1].IsArray()) {
    const auto buffers = info[1].As<Napi::Array>();
    for (uint32_t i = 0, count = buffers.Length(); i < count; ++i) {
      if (const Napi::Value buffer = buffers.Get(i); buffer.IsObject())
        ExternalBuffer::Revoke(buffer.As<Napi::Object>());
    }
  }
  Turns::Shared().End(ToSize(info[0]));
  return {};
}

}  // namespace

void ExportDispatch(Napi::Object exports) {
  Export(exports, "device", "reserveTurn", ReserveTurn);
  Export(exports, "device", "awaitTurn", AwaitTurn);
  Export(exports, "device", "endTurn", EndTurn);
}

}  // namespace tensorkeep::binding
