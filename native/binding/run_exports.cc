#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "run/retention_job.h"

namespace tensorkeep::binding {
namespace {

StepOutline ToOutline(Napi::Value value) {
  const auto step = value.As<Napi::Object>();
  return {ToText(step["path"]), ToVector(step["trees"], ToText), ToVector(step["files"], ToText)};
}

Napi::Array FromMoved(Napi::Env env, const std::vector<Moved>& all) {
  return FromVector(env, all, [&](const Moved& moved) {
    Napi::Object object = Napi::Object::New(env);
    object["from"] = moved.from;
    object["to"] = moved.to;
    return object;
  });
}

Napi::Value OpenRun(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  const auto given = info[1].As<Napi::Object>();
  const RunOptions options{.is_mirror = ToBool(given["isMirror"]),
                           .is_follower = ToBool(given["isFollower"]),
                           .keeps_last_finite = ToBool(given["keepsLastFinite"]),
                           .keeps_all = ToBool(given["keepsAll"])};
  const auto open = [path, options, counterpart = ToText(given["counterpart"])] {
    RunOptions all = options;
    if (!counterpart.empty()) all.readers = Readers::Of(SourceFor(counterpart), counterpart);
    return std::make_shared<Run>(RepositoryFor(path), path, all);
  };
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

Napi::Value HasWriter(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  const auto ask = [path] { return Run::HasWriter(RepositoryFor(path), path); };
  return Client::StartCall(info.Env(), path, ask, Napi::Boolean::New);
}

Napi::Value SetLatestStep(const Napi::CallbackInfo& info) {
  LatestStep latest{ToText(info[1])};
  if (!info[2].IsUndefined()) {
    const auto leaves = ToVector(info[2], [](Napi::Value value) {
      const auto pair = value.As<Napi::Array>();
      const Napi::Value step = pair.Get(1U);
      return std::pair(ToText(pair.Get(0U)),
                       step.IsNull() ? std::nullopt : std::optional<uint64_t>(ToSize(step)));
    });
    latest.non_finite.emplace(leaves.begin(), leaves.end());
  }
  ObjectAt<Run>(info[0])->SetLatest(std::move(latest));
  return {};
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
    constexpr std::array kKinds = {"absent", "directory", "file", "brokenLink"};
    Napi::Object object = Napi::Object::New(env);
    object["kind"] = kKinds.at(static_cast<size_t>(step.kind));
    if (step.kind == StepFiles::Kind::kFile) object["head"] = FromBytes(env, step.head);
    object["size"] = FromSize(env, step.size);
    object["names"] = FromTexts(env, step.names);
    object["directories"] = FromVector(env, step.inner_names, [&](const auto& entry) {
      Napi::Object directory = Napi::Object::New(env);
      directory["name"] = entry.first;
      directory["names"] = FromTexts(env, entry.second);
      return directory;
    });
    object["isSealed"] = step.is_sealed;
    object["stepText"] = step.step_text;
    object["metricsText"] = step.metrics_text;
    object["notesText"] = step.notes_text;
    if (step.damage) object["damage"] = FromError(env, *step.damage);
    if (step.loss) object["loss"] = FromError(env, *step.loss);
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

Napi::Value FindForeignFiles(const Napi::CallbackInfo& info) {
  const StepOutline step = ToOutline(info[0]);
  const auto list = [step] { return ListForeignFiles(RepositoryFor(step.path), step); };
  return Client::StartCall(info.Env(), step.path, list, FromTexts);
}

Napi::Value RemoveSteps(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto remove = [run, steps = ToVector(info[1], ToOutline)] {
    std::vector<Moved> set_aside;
    for (const StepOutline& step : steps)
      std::ranges::move(run->Remove(step), std::back_inserter(set_aside));
    return set_aside;
  };
  return Client::StartCall(info.Env(), run->directory(), remove, FromMoved);
}

Napi::Value SetAside(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto move = [run, path = ToText(info[1])] { return run->SetAside(path); };
  const auto convert = [](Napi::Env env, const std::string& path) {
    return Napi::String::New(env, path);
  };
  return Client::StartCall(info.Env(), run->directory(), move, convert);
}

Napi::Object FromRetention(Napi::Env env, const RetentionResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object["mirrored"] = result.mirrored;
  object["skipped"] = result.skipped;
  object["removed"] = FromTexts(env, result.removed);
  object["setAside"] = FromMoved(env, result.set_aside);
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
      .expired = ToVector(spec["expired"], ToOutline),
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
  Export(exports, "hasWriter", HasWriter);
  Export(exports, "setLatestStep", SetLatestStep);
  Export(exports, "listRun", ListRun);
  Export(exports, "stepExists", StepExists);
  Export(exports, "readSteps", ReadSteps);
  Export(exports, "findForeignFiles", FindForeignFiles);
  Export(exports, "removeSteps", RemoveSteps);
  Export(exports, "setAside", SetAside);
  Export(exports, "retain", Retain);
  Export(exports, "sweep", Sweep);
}

}  // namespace tensorkeep::binding
