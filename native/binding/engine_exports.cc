#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "system/thread.h"

namespace tensorkeep::binding {
namespace {

Settings ToSettings(Napi::Value value) {
  const auto object = value.As<Napi::Object>();
  Settings settings{.threads = ToSize(object["threads"]),
                    .cores = ToSizes(object["cores"]),
                    .memory_budget = ToSize(object["memoryBudget"]),
                    .reserved_bytes = ToSize(object["reserveBytes"])};
  const Napi::Value idle_timeout = object["idleTimeoutMs"];
  if (!idle_timeout.IsUndefined())
    settings.idle_timeout = std::chrono::milliseconds(ToSize(idle_timeout));
  return settings;
}

Napi::Value Attach(const Napi::CallbackInfo& info) {
  static std::once_flag defaults_set;
  const Settings defaults = ToSettings(info[1]);
  std::call_once(defaults_set, [&] { SharedEngine().Configure(defaults); });
  Client::Attach(info[0].As<Napi::Function>());
  return {};
}

Napi::Value Configure(const Napi::CallbackInfo& info) {
  SharedEngine().Configure(ToSettings(info[0]));
  return {};
}

Napi::Value GetSettings(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const Settings settings = SharedEngine().settings();
  Napi::Object object = Napi::Object::New(env);
  object["threads"] = FromSize(env, settings.threads);
  object["cores"] = FromSizes(env, settings.cores);
  object["memoryBudget"] = FromSize(env, settings.memory_budget);
  object["reserveBytes"] = FromSize(env, settings.reserved_bytes);
  if (settings.idle_timeout) object["idleTimeoutMs"] = settings.idle_timeout->count();
  return object;
}

Napi::Value GetMemoryStats(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const MemoryStats stats = SharedEngine().memory_stats();
  Napi::Object object = Napi::Object::New(env);
  object["used"] = FromSize(env, stats.used);
  object["peak"] = FromSize(env, stats.peak);
  object["stagingRoom"] = FromSize(env, stats.staging_room);
  object["pooled"] = FromSize(env, stats.pooled);
  return object;
}

Napi::Value GetAllowedCores(const Napi::CallbackInfo& info) {
  return FromSizes(info.Env(), AllowedCores());
}

Napi::Value Poll(const Napi::CallbackInfo& info) { return Client::Of(info.Env()).Poll(info[0]); }

Napi::Value Block(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Job> job = Client::Of(info.Env()).operations.At(info[0]).job;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(ToSize(info[2]));
  return Napi::Boolean::New(info.Env(), ToText(info[1]) == "done"
                                            ? SharedEngine().WaitUntilDone(*job, deadline)
                                            : SharedEngine().WaitUntilReleased(job, deadline));
}

Napi::Value Abort(const Napi::CallbackInfo& info) {
  SharedEngine().Abort(*Client::Of(info.Env()).operations.At(info[0]).job);
  return {};
}

}  // namespace

void ExportEngine(Napi::Object exports) {
  exports["canPinBuffers"] = CanPinBuffers();
  Export(exports, "attach", Attach);
  Export(exports, "configure", Configure);
  Export(exports, "settings", GetSettings);
  Export(exports, "memoryStats", GetMemoryStats);
  Export(exports, "allowedCores", GetAllowedCores);
  Export(exports, "poll", Poll);
  Export(exports, "block", Block);
  Export(exports, "abort", Abort);
}

}  // namespace tensorkeep::binding
