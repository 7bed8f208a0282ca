#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "format/layout.h"
#include "system/signals.h"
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
  if (const Napi::Value budget = object["deviceSnapshotBudget"]; !budget.IsUndefined())
    settings.device_snapshot_budget = ToSize(budget);
  return settings;
}

Napi::Value Attach(const Napi::CallbackInfo& info) {
  static std::once_flag defaults_set;
  const Settings defaults = ToSettings(info[1]);
  std::call_once(defaults_set, [&] { SharedEngine().Configure(defaults); });
  Client& client = Client::Attach(info[0].As<Napi::Function>(), ToThreadId(info[2]));
  if (info[3].IsUndefined()) return {};
  const View view = ToView(info[3]);
  if (view.bytes.size() < sizeof(int32_t))
    throw Error(Code::kInvalidArgument, "a flag needs four bytes");
  client.at_exit = [flag = reinterpret_cast<std::atomic<int32_t>*>(view.bytes.data()),
                    pin = PinBuffer(view.buffer)] { *flag = 1; };
  return {};
}

Napi::Value Configure(const Napi::CallbackInfo& info) {
  SharedEngine().Configure(ToSettings(info[0]));
  PinReservedMemory();
  return {};
}

Napi::Object FromSettings(Napi::Env env, const Settings& settings) {
  Napi::Object object = Napi::Object::New(env);
  object["threads"] = FromSize(env, settings.threads);
  object["cores"] = FromSizes(env, settings.cores);
  object["memoryBudget"] = FromSize(env, settings.memory_budget);
  object["reserveBytes"] = FromSize(env, settings.reserved_bytes);
  if (settings.idle_timeout) object["idleTimeoutMs"] = settings.idle_timeout->count();
  if (settings.device_snapshot_budget)
    object["deviceSnapshotBudget"] = FromSize(env, *settings.device_snapshot_budget);
  return object;
}

Napi::Object FromUsage(Napi::Env env, const Device& device) {
  Napi::Object kinds = Napi::Object::New(env);
  for (size_t kind = 0; kind < kMemoryKinds; ++kind) {
    const Device::Usage& usage = device.usage(static_cast<MemoryKind>(kind));
    Napi::Object use = Napi::Object::New(env);
    use["used"] = FromSize(env, usage.used);
    use["peak"] = FromSize(env, usage.peak);
    kinds[kMemoryKindNames[kind]] = use;
  }
  return kinds;
}

Napi::Value GetSpareMemory(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  Napi::Object devices = Napi::Object::New(env);
  for (const auto& [device, use] : SharedEngine().spare_pool()->uses()) {
    Napi::Object object = Napi::Object::New(env);
    object["used"] = FromSize(env, use.used);
    object["pooled"] = FromSize(env, use.pooled);
    devices[device->name()] = object;
  }
  return devices;
}

Napi::Value GetStatus(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const MemoryStats stats = SharedEngine().memory_stats();
  Napi::Object object = Napi::Object::New(env);
  object["settings"] = FromSettings(env, SharedEngine().settings());
  object["allowedCores"] = FromSizes(env, AllowedCores());
  object["used"] = FromSize(env, stats.used);
  object["peak"] = FromSize(env, stats.peak);
  object["pooled"] = FromSize(env, stats.pooled);
  if (!info[0].IsUndefined()) object["device"] = FromUsage(env, ToDevice(info[0]));
  return object;
}

Napi::Value Barrier(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Job> barrier = SharedEngine().NewBarrier();
  return barrier ? Client::Of(info.Env()).Start(info.Env(), {barrier}) : Napi::Value();
}

Napi::Value Poll(const Napi::CallbackInfo& info) { return Client::Of(info.Env()).Poll(info[0]); }

Napi::Value Block(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto wait = ToText(info[1]) == "done" ? &Engine::WaitUntilDone : &Engine::WaitUntilReleased;
  return Napi::Boolean::New(info.Env(), (SharedEngine().*wait)(*client.operations.At(info[0]).job,
                                                               client.WaiterFor(info[2])));
}

Napi::Value ReportProgress(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).operations.At(info[0]).job->reports_progress = true;
  return {};
}

Napi::Value Abort(const Napi::CallbackInfo& info) {
  SharedEngine().Abort(*Client::Of(info.Env()).operations.At(info[0]).job,
                       info[1].IsUndefined() ? std::nullopt : std::optional(ToError(info[1])));
  return {};
}

Napi::Value Release(const Napi::CallbackInfo& info) {
  auto& objects = Client::Of(info.Env()).objects;
  if (auto* const memory = std::get_if<DeviceMemory>(&objects.At(info[0])))
    memory->Close(info.Env(), info[1].ToBoolean());
  objects.Remove(info[0]);
  return {};
}

Napi::Value CountSignal(const Napi::CallbackInfo& info) {
  const int number = static_cast<int>(ToSize(info[0]));
  const bool forward = ToBool(info[1]);
  StartCountingSignal(number, forward);
  return NewHandle(info.Env(), std::shared_ptr<void>(
                                   nullptr, [=](void*) { StopCountingSignal(number, forward); }));
}

Napi::Value GetSignalCount(const Napi::CallbackInfo& info) {
  return FromSize(info.Env(), SignalCount(static_cast<int>(ToSize(info[0]))));
}

}  // namespace

void ExportEngine(Napi::Object exports) {
  const Napi::Env env = exports.Env();
  exports["canPinBuffers"] = CanPinBuffers(env);
  exports["canPinWasmMemory"] = PinBuffer(Napi::ArrayBuffer::New(env, 1)) != nullptr;
  exports["minMemoryBudget"] = FromSize(env, kMinMemoryBudget);
  exports["maxChunkBytes"] = FromSize(env, kMaxChunkBytes);
  exports["maxEncodedChunkBytes"] = FromSize(env, kMaxEncodedChunkBytes);
  exports["maxCastChunkBytes"] = FromSize(env, kMaxCastChunkBytes);
  exports["maxTreeFileBytes"] = FromSize(env, kMaxTreeFileBytes);
  exports["maxStepFileBytes"] = FromSize(env, kMaxStepFileBytes);
  Napi::Object names = Napi::Object::New(env);
  names["seal"] = std::string(kSealFile);
  names["tree"] = std::string(kTreeFile);
  names["manifest"] = std::string(kManifestFile);
  names["orbaxTree"] = std::string(kOrbaxTreeFile);
  names["step"] = std::string(kOrbaxStepFile);
  names["metrics"] = std::string(kMetricsFile);
  exports["fileNames"] = names;
  Export(exports, "attach", Attach);
  Export(exports, "configure", Configure);
  Export(exports, "status", GetStatus);
  Export(exports, "spareMemory", GetSpareMemory);
  Export(exports, "barrier", Barrier);
  Export(exports, "operation", "poll", Poll);
  Export(exports, "operation", "block", Block);
  Export(exports, "operation", "reportProgress", ReportProgress);
  Export(exports, "operation", "abort", Abort);
  Export(exports, "release", Release);
  Export(exports, "countSignal", CountSignal);
  Export(exports, "signalCount", GetSignalCount);
}

}  // namespace tensorkeep::binding
