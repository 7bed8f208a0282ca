#pragma once

#include <napi.h>

#include <atomic>
#include <map>

#include "binding/buffer_pin.h"
#include "binding/device_memory.h"
#include "binding/mailbox.h"
#include "commit/safetensors_output.h"
#include "format/reader.h"
#include "run/run.h"
#include "save/late_memory.h"
#include "save/save_plan.h"
#include "scheduler/call_job.h"
#include "scheduler/engine.h"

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
  // These keep the caller's memory alive until the job has released it.
  Napi::ObjectReference views;
  std::vector<BufferPin> pins;
  std::vector<BufferPin> held;  // And these, until it is done.
  std::shared_ptr<LateMemory> late;
  Producers followed;  // Those whose earlier work its copies wait for.
  // Whether a notice is on its way. One is enough, however long the event loop is away.
  std::shared_ptr<std::atomic<bool>> posted = std::make_shared<std::atomic<bool>>(false);
};

// What one JavaScript environment (the main thread or a worker) has in the engine. Used only on
// that environment's thread.
class Client {
 public:
  static Client& Of(Napi::Env env);

  // `listener` is called with the handle of an operation whose status has changed.
  static void Attach(Napi::Function listener);

  uint32_t Start(Napi::Env env, Operation operation);

  // Starts `work` on an I/O thread. The operation's result is `convert(env, what it returned)`.
  template <typename Work, typename Convert>
  Napi::Value StartCall(Napi::Env env, Work work, Convert convert,
                        std::shared_ptr<Job> after = nullptr) {
    const auto returned = std::make_shared<decltype(work())>();
    Operation operation;
    operation.job =
        std::make_shared<CallJob>([returned, work] { *returned = work(); }, std::move(after));
    operation.result = [returned, convert](Napi::Env later) { return convert(later, *returned); };
    return Napi::Number::New(env, Start(env, std::move(operation)));
  }

  // The status. Once that is `done`, it has the result too and the handle is gone.
  Napi::Object Poll(Napi::Value handle);

  // Has the engine let go of this environment's memory before any other addon is taken down, since
  // one that has lent memory frees that regardless.
  void DetachFirst(Napi::Env env);

  Handles<Operation> operations;
  Handles<std::shared_ptr<const SavePlan>> plans;
  Handles<std::shared_ptr<const OpenCheckpoint>> checkpoints;
  Handles<std::shared_ptr<SafetensorsOutput>> outputs;
  Handles<DeviceMemory> memories;
  const std::shared_ptr<Orphans> orphans = std::make_shared<Orphans>();
  Handles<std::shared_ptr<Run>> runs;
  Handles<std::shared_ptr<void>> signal_counts;

  // Called when the environment goes away, and runs no more JavaScript.
  std::function<void()> at_exit;

 private:
  // Aborts everything, and waits until the engine has let go of this environment's memory.
  void Detach();
  static void OnCleanup(void* self) { static_cast<Client*>(self)->Detach(); }

  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace tensorkeep::binding
