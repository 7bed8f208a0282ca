#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "run/retention_job.h"

namespace tensorkeep::binding {
namespace {

Napi::Value OpenRun(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  const auto open = [path] { return std::make_shared<Run>(RepositoryFor(path), path); };
  return Client::StartCall(info.Env(), path, open, NewHandle<std::shared_ptr<Run>>);
}

Napi::Value CloseRun(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  Client::Of(info.Env()).objects.Remove(info[0]);
  const auto unlock = [run] {
    run->Unlock();
    return true;
  };
  return Client::StartCall(info.Env(), run->directory(), unlock, FromNothing);
}

Napi::Value ListRun(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  return Client::StartCall(
      info.Env(), path, [path] { return RepositoryFor(path).ListRun(path); }, FromTexts);
}

Napi::Value StepExists(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  return Client::StartCall(
      info.Env(), path, [path] { return RepositoryFor(path).HoldsStep(path); }, Napi::Boolean::New);
}

Napi::Array FromSteps(Napi::Env env, const std::vector<StepFiles>& steps) {
  return FromVector(env, steps, [&](const StepFiles& step) {
    Napi::Object object = Napi::Object::New(env);
    object["isStep"] = step.is_step;
    object["damage"] = step.damage ? step.damage->what() : "";
    object["stepText"] = step.step_text;
    object["metricsText"] = step.metrics_text;
    object["names"] = FromTexts(env, step.names);
    return object;
  });
}

Napi::Value ReadSteps(const Napi::CallbackInfo& info) {
  const std::string run = ToText(info[0]);
  const auto read = [run, paths = ToVector(info[1], ToText)] {
    std::vector<StepFiles> steps(paths.size());
    SeveralAtOnce(paths.size(),
                  [&](size_t i) { steps[i] = RepositoryFor(run).ReadStep(paths[i]); });
    return steps;
  };
  return Client::StartCall(info.Env(), run, read, FromSteps);
}

Napi::Value RemoveSteps(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto remove = [run, paths = ToVector(info[1], ToText)] {
    for (const std::string& path : paths) run->Remove(path);
    return true;
  };
  return Client::StartCall(info.Env(), run->directory(), remove, FromNothing);
}

Napi::Object FromRetention(Napi::Env env, const RetentionResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object["mirrored"] = result.mirrored;
  object["removed"] = FromTexts(env, result.removed);
  object["missing"] = FromTexts(env, result.missing);
  object["damage"] =
      FromVector(env, result.damage, [&](const Error& error) { return FromError(env, error); });
  if (result.prune_error) object["pruneFailure"] = FromError(env, *result.prune_error);
  return object;
}

Napi::Value Retain(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  const auto job = std::make_shared<RetentionJob>(RetentionRequest{
      .run = ObjectAt<Run>(spec["run"]),
      .mirror = spec.Get("mirror").IsUndefined() ? nullptr : ObjectAt<Run>(spec["mirror"]),
      .step = ToText(spec["step"]),
      .expired = ToVector(spec["expired"], ToText),
      .needed = ToVector(spec["needed"], ToText),
  });
  if (!spec.Get("after").IsUndefined())
    job->order.after = {client.operations.At(spec["after"]).job};
  return client.Start(info.Env(), {.job = job, .result = [job](Napi::Env env) {
                                     return FromRetention(env, job->result());
                                   }});
}

Napi::Array FromLeftovers(Napi::Env env, const std::vector<Leftover>& leftovers) {
  return FromVector(env, leftovers, [&](const Leftover& leftover) {
    constexpr std::array kStates = {"dead", "live", "unknown", "displaced"};
    Napi::Object object = Napi::Object::New(env);
    object["paths"] = FromTexts(env, leftover.paths);
    object["state"] = kStates.at(static_cast<size_t>(leftover.state));
    if (leftover.bytes) object["bytes"] = FromSize(env, *leftover.bytes);
    return object;
  });
}

Napi::Value Sweep(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  const auto sweep = [path, dry_run = ToBool(info[1])] {
    return RepositoryFor(path).Sweep(path, dry_run);
  };
  return Client::StartCall(info.Env(), path, sweep, FromLeftovers);
}

}  // namespace

void ExportRuns(Napi::Object exports) {
  Export(exports, "openRun", OpenRun);
  Export(exports, "closeRun", CloseRun);
  Export(exports, "listRun", ListRun);
  Export(exports, "stepExists", StepExists);
  Export(exports, "readSteps", ReadSteps);
  Export(exports, "removeSteps", RemoveSteps);
  Export(exports, "retain", Retain);
  Export(exports, "sweep", Sweep);
}

}  // namespace tensorkeep::binding
