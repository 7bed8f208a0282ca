#include <array>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "commit/disk_scratch.h"
#include "commit/store_upkeep.h"
#include "format/step_reader.h"
#include "run/retention_job.h"
#include "save/save_job.h"
#include "scheduler/call_job.h"
#include "storage/s3_store.h"
#include "system/signals.h"

namespace tensorkeep::binding {
namespace {

// A store takes far longer to answer than a disk, so it is asked about several paths at once.
void ForEachPath(const std::vector<std::string>& paths, const std::function<void(size_t)>& work) {
  if (!paths.empty() && StorageFor(paths[0]).objects() != nullptr)
    return SeveralAtOnce(paths.size(), work);
  for (size_t i = 0; i < paths.size(); ++i) work(i);
}

Napi::Array FromTexts(Napi::Env env, const std::vector<std::string>& texts) {
  return FromVector(env, texts, std::identity());
}

Napi::Object FromAftercare(Napi::Env env, const RetentionResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object["removed"] = FromTexts(env, result.removed);
  object["missing"] = FromTexts(env, result.missing);
  object["damage"] =
      FromVector(env, result.damage, [&](const Error& error) { return FromError(env, error); });
  return object;
}

std::shared_ptr<SaveJob> ToSave(Napi::Value handle) {
  auto save =
      std::dynamic_pointer_cast<SaveJob>(Client::Of(handle.Env()).operations.At(handle).job);
  if (!save) throw Error(Code::kInvalidArgument, "the operation is not a save");
  return save;
}

Aftercare ToAftercare(Napi::Value value) {
  const auto object = value.As<Napi::Object>();
  return {ToVector(object["expired"], ToText), ToVector(object["needed"], ToText)};
}

Napi::Value OpenRun(const Napi::CallbackInfo& info) {
  return Client::Of(info.Env())
      .StartCall(
          info.Env(),
          [path = ToText(info[0])] { return std::make_shared<Run>(StorageFor(path), path); },
          [](Napi::Env env, const std::shared_ptr<Run>& run) {
            return FromSize(env, Client::Of(env).runs.Add(run));
          });
}

Napi::Value CloseRun(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const std::shared_ptr<Run> run = client.runs.At(info[0]);
  client.runs.Remove(info[0]);
  const auto unlock = [run] {
    run->Unlock();
    return size_t{0};
  };
  return client.StartCall(info.Env(), unlock, FromSize);
}

Napi::Value ReadSteps(const Napi::CallbackInfo& info) {
  const auto read = [paths = ToVector(info[0], ToText)] {
    std::vector<StepFiles> steps(paths.size());
    ForEachPath(paths, [&](size_t i) { steps[i] = ReadStep(StorageFor(paths[i]), paths[i]); });
    return steps;
  };
  return Client::Of(info.Env())
      .StartCall(info.Env(), read, [](Napi::Env env, const std::vector<StepFiles>& steps) {
        return FromVector(env, steps, [&](const StepFiles& step) {
          Napi::Object object = Napi::Object::New(env);
          object["isStep"] = step.is_step;
          object["damage"] = step.damage;
          object["stepText"] = step.step_text;
          object["metricsText"] = step.metrics_text;
          object["names"] = FromTexts(env, step.names);
          return object;
        });
      });
}

Napi::Value RemoveSteps(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto remove = [run = client.runs.At(info[0]), paths = ToVector(info[1], ToText)] {
    for (const std::string& path : paths) run->Remove(path);
    return paths.size();
  };
  return client.StartCall(info.Env(), remove, FromSize);
}

Napi::Value TakeCareAfter(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const std::shared_ptr<SaveJob> save = ToSave(info[1]);
  const auto work = [run = client.runs.At(info[0]), save, aftercare = ToAftercare(info[2])] {
    return save->result().committed ? TakeCare(*run, aftercare) : RetentionResult{};
  };
  return client.StartCall(info.Env(), work, FromAftercare, save);
}

Napi::Value MirrorStep(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  const auto job = std::make_shared<MirrorJob>(MirrorRequest{
      .tiers = {client.runs.At(spec["run"]), client.runs.At(spec["mirror"])},
      .step = ToText(spec["step"]),
      .aftercare = ToAftercare(spec),
      .after = spec.Get("after").IsUndefined() ? nullptr : ToSave(spec["after"]),
  });
  Operation operation{.job = job};
  operation.result = [job](Napi::Env env) {
    Napi::Object object = FromAftercare(env, job->aftercare());
    object["mirrored"] = job->mirrored();
    if (job->aftercare_error()) object["failure"] = FromError(env, *job->aftercare_error());
    return object;
  };
  return FromSize(info.Env(), client.Start(info.Env(), std::move(operation)));
}

Napi::Value ListNames(const Napi::CallbackInfo& info) {
  const auto list = [path = ToText(info[0])] {
    Storage& storage = StorageFor(path);
    // On a store, a directory that is absent is one that is empty.
    if (storage.objects() == nullptr && storage.Stat(path + "/").kind != FileInfo::Kind::kDirectory)
      throw Error(Code::kNotFound, "there is no such directory");
    return storage.List(path);
  };
  return Client::Of(info.Env()).StartCall(info.Env(), list, FromTexts);
}

Napi::Value StepExists(const Napi::CallbackInfo& info) {
  const auto look = [path = ToText(info[0])] { return HoldsStep(StorageFor(path), path); };
  return Client::Of(info.Env()).StartCall(info.Env(), look, Napi::Boolean::New);
}

Napi::Value Sweep(const Napi::CallbackInfo& info) {
  const auto sweep = [path = ToText(info[0]), dry_run = ToBool(info[1])] {
    Storage& storage = StorageFor(path);
    ObjectStore* const store = storage.objects();
    return store != nullptr ? SweepPrefixes(*store, path, store->lease(), dry_run)
                            : SweepDirectory(storage, path, dry_run);
  };
  const auto convert = [](Napi::Env env, const std::vector<Leftover>& leftovers) {
    return FromVector(env, leftovers, [&](const Leftover& leftover) {
      constexpr std::array kStates = {"dead", "live", "unknown", "displaced"};
      Napi::Object object = Napi::Object::New(env);
      object["paths"] = FromTexts(env, leftover.paths);
      object["state"] = kStates.at(static_cast<size_t>(leftover.state));
      if (leftover.bytes) object["bytes"] = FromSize(env, *leftover.bytes);
      return object;
    });
  };
  return Client::Of(info.Env()).StartCall(info.Env(), sweep, convert);
}

Napi::Value SetS3Settings(const Napi::CallbackInfo& info) {
  ConfigureS3(ToText(info[0]), std::chrono::milliseconds(ToSize(info[1])));
  return {};
}

Napi::Value CountSignal(const Napi::CallbackInfo& info) {
  const int number = static_cast<int>(ToSize(info[0]));
  StartCountingSignal(number, ToBool(info[1]));
  const std::shared_ptr<void> counting(nullptr, [number](void*) { StopCountingSignal(number); });
  return FromSize(info.Env(), Client::Of(info.Env()).signal_counts.Add(counting));
}

Napi::Value StopCounting(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).signal_counts.Remove(info[0]);
  return {};
}

Napi::Value GetSignalCount(const Napi::CallbackInfo& info) {
  return FromSize(info.Env(), SignalCount(static_cast<int>(ToSize(info[0]))));
}

}  // namespace

void ExportRuns(Napi::Object exports) {
  Export(exports, "openRun", OpenRun);
  Export(exports, "closeRun", CloseRun);
  Export(exports, "readSteps", ReadSteps);
  Export(exports, "removeSteps", RemoveSteps);
  Export(exports, "takeCareAfter", TakeCareAfter);
  Export(exports, "mirrorStep", MirrorStep);
  Export(exports, "listNames", ListNames);
  Export(exports, "stepExists", StepExists);
  Export(exports, "sweep", Sweep);
  Export(exports, "configureS3", SetS3Settings);
  Export(exports, "countSignal", CountSignal);
  Export(exports, "stopCounting", StopCounting);
  Export(exports, "signalCount", GetSignalCount);
}

}  // namespace tensorkeep::binding
