#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "checkpoint/step_reader.h"
#include "engine/call_job.h"
#include "engine/save_job.h"
#include "system/signals.h"

namespace tensorkeep::binding {
namespace {

Napi::Value OpenRun(const Napi::CallbackInfo& info) {
  return Client::Of(info.Env())
      .StartCall(
          info.Env(),
          [path = ToText(info[0])] { return std::make_shared<Run>(LocalStorage(), path); },
          [](Napi::Env env, const std::shared_ptr<Run>& run) {
            return FromSize(env, Client::Of(env).runs.Add(run));
          });
}

Napi::Value CloseRun(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  client.runs.At(info[0])->Unlock();
  client.runs.Remove(info[0]);
  return {};
}

Napi::Value ReadSteps(const Napi::CallbackInfo& info) {
  const auto read = [paths = ToVector(info[0], ToText)] {
    std::vector<StepFiles> steps;
    steps.reserve(paths.size());
    for (const std::string& path : paths) steps.push_back(ReadStep(LocalStorage(), path));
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
          object["names"] = FromVector(env, step.names, std::identity());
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
  const auto save = std::dynamic_pointer_cast<SaveJob>(client.operations.At(info[1]).job);
  if (!save) throw Error(Code::kInvalidArgument, "the operation is not a save");
  const auto work = [run = client.runs.At(info[0]), save,
                     aftercare = Aftercare{ToVector(info[2], ToText), ToVector(info[3], ToText)}] {
    return save->result().committed ? TakeCare(*run, aftercare) : AftercareResult{};
  };
  const auto convert = [](Napi::Env env, const AftercareResult& result) {
    Napi::Object object = Napi::Object::New(env);
    object["pruned"] = result.pruned;
    object["damage"] =
        FromVector(env, result.damage, [&](const Error& error) { return FromError(env, error); });
    return object;
  };
  return client.StartCall(info.Env(), work, convert, save);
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
  Export(exports, "countSignal", CountSignal);
  Export(exports, "stopCounting", StopCounting);
  Export(exports, "signalCount", GetSignalCount);
}

}  // namespace tensorkeep::binding
