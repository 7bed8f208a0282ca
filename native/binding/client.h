#pragma once

#include <napi.h>

#include <atomic>
#include <map>
#include <variant>

#include "binding/buffer_pin.h"
#include "binding/device_memory.h"
#include "binding/mailbox.h"
#include "commit/safetensors_output.h"
#include "format/reader.h"
#include "restore/held_chunks.h"
#include "run/run.h"
#include "save/save_plan.h"
#include "save/snapshot.h"
#include "scheduler/engine.h"
#include "scheduler/job.h"
#include "storage/files.h"

namespace tensorkeep::binding {

// One engine serves the whole process, so that worker threads share its budget. Never destroyed:
// exiting must not wait for its threads.
Engine& SharedEngine();

// Native objects that JavaScript refers to by number and drops explicitly. Finalizers would not do:
// they never run in a loop that does not yield.
template <typename T>
class Handles {
 public:
  uint32_t Add(T item) {
    while (items_.contains(++last_)) {  // After four billion, the numbers come round again.
    }
    items_.emplace(last_, std::move(item));
    return last_;
  }

  T& At(Napi::Value handle) {
    const auto found = items_.find(handle.As<Napi::Number>().Uint32Value());
    if (found == items_.end()) throw Error(Code::kInvalidArgument, "a native handle is stale");
    return found->second;
  }

  // Looks a handle up in a table of variants.
  template <typename Kind>
  Kind& At(Napi::Value handle) {
    if (Kind* const found = std::get_if<Kind>(&At(handle))) return *found;
    throw Error(Code::kInvalidArgument, "a native handle is of another kind");
  }

  void Remove(Napi::Value handle) { items_.erase(handle.As<Napi::Number>().Uint32Value()); }

  std::map<uint32_t, T>& items() { return items_; }

 private:
  std::map<uint32_t, T> items_;
  uint32_t last_ = 0;
};

// A job that JavaScript has started and not yet collected.
struct Operation {
  std::shared_ptr<Job> job;
  // Ends what only JavaScript could have ended, when the environment goes away.
  std::function<void()> on_detach;
  // Makes the value of a job that succeeded, if it has one.
  std::function<Napi::Value(Napi::Env)> result;
  // Keep the caller's memory alive until the job has released it.
  Napi::ObjectReference views;
  std::vector<BufferPin> pins;
  // Keep alive what a save encodes in place, until it is done.
  std::vector<BufferPin> in_place_pins;
  // Keep the owners of device memory alive until the job is done, since a snapshot on the device
  // may read it after the job has released it.
  std::vector<BufferPin> owners;
  std::vector<std::shared_ptr<LateMemory>> late;  // `supply` fills these in.
  Producers followed;    // The queues whose earlier work its copies wait for.
  std::string saves_to;  // The path, if it is a save.
};

// Node numbers its threads from 0, and that is kNoThread here.
inline ThreadId ToThreadId(Napi::Value number) {
  return number.As<Napi::Number>().Uint32Value() + 1;
}

// What one JavaScript environment (the main thread or a worker) has in the engine. Used only on
// that environment's thread.
class Client {
 public:
  static Client& Of(Napi::Env env);

  // `listener` is called with the handle of an operation whose status has changed.
  static Client& Attach(Napi::Function listener, ThreadId thread);

  // Makes a waiter for a wait on this thread of at most so many milliseconds.
  Waiter WaiterFor(Napi::Value milliseconds) const;

  // Returns the handle.
  Napi::Value Start(Napi::Env env, Operation operation);

  // Starts `work` on an I/O thread, as a use of the storage that `path` lies in. The operation's
  // result is `convert(env, what it returned)`.
  template <typename Work, typename Convert>
  static Napi::Value StartCall(Napi::Env env, std::string_view path, Work work, Convert convert,
                               std::vector<std::shared_ptr<Job>> after = {}) {
    const auto returned = std::make_shared<decltype(work())>();
    Operation operation{
        std::make_shared<CallJob>(Task{.run = [returned, work] { *returned = work(); }})};
    operation.job->order = {.after = std::move(after), .storage = StorageNameOf(path)};
    operation.result = [returned, convert](Napi::Env later) {
      const auto result = std::move(*returned);  // The job may outlive the call.
      return convert(later, result);
    };
    return Of(env).Start(env, std::move(operation));
  }

  // The status. Once that is `done`, it has the result too and the handle is gone.
  Napi::Object Poll(Napi::Value handle);

  // Has the engine let go of this environment's memory before any other addon is taken down, since
  // one that has lent memory frees that regardless.
  void DetachFirst(Napi::Env env);

  ThreadId thread = kNoThread;
  Handles<Operation> operations;
  // Whatever `release` takes. The last kind is for objects that are only held and released.
  Handles<std::variant<std::shared_ptr<const SavePlan>, std::shared_ptr<OpenCheckpoint>,
                       std::shared_ptr<SafetensorsOutput>, std::shared_ptr<Run>,
                       std::shared_ptr<HeldChunks>, DeviceMemory, std::shared_ptr<void>>>
      objects;
  const std::shared_ptr<FinalizedMemory> finalized = std::make_shared<FinalizedMemory>();

  // Called when the environment goes away, and runs no more JavaScript.
  std::function<void()> at_exit;

 private:
  // Aborts everything, and waits until the engine has let go of this environment's memory.
  void Detach();
  static void OnCleanup(void* self) { static_cast<Client*>(self)->Detach(); }

  std::shared_ptr<Mailbox> mailbox_;
};

// The native object that a handle stands for.
template <typename T>
std::shared_ptr<T> ObjectAt(Napi::Value handle) {
  return Client::Of(handle.Env()).objects.At<std::shared_ptr<T>>(handle);
}

inline DeviceMemory& MemoryAt(Napi::Value handle) {
  return Client::Of(handle.Env()).objects.At<DeviceMemory>(handle);
}

template <typename T>
Napi::Value NewHandle(Napi::Env env, T object) {
  return Napi::Number::New(env, Client::Of(env).objects.Add(std::move(object)));
}

}  // namespace tensorkeep::binding
