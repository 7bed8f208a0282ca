#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "run/retention_job.h"
#include "storage/disk_use.h"
#include "storage/files.h"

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

Napi::Value SetSteps(const Napi::CallbackInfo& info) {
  const auto steps = ToVector(info[1], [](Napi::Value value) {
    const auto step = value.As<Napi::Object>();
    return BankedStep{ToText(step["path"]), ToSize(step["bank"]) % 2};
  });
  std::optional<WatchedLeaves> watched;
  if (!info[2].IsUndefined()) {
    const auto leaves = ToVector(info[2], [](Napi::Value value) {
      const auto leaf = value.As<Napi::Object>();
      const Napi::Value step = leaf["lastGoodStep"];
      return std::pair(
          ToText(leaf["name"]),
          WatchedLeaf{static_cast<NumberKinds>(ToSize(leaf["usual"])),
                      step.IsUndefined() ? std::nullopt : std::optional<uint64_t>(ToSize(step)),
                      ToBool(leaf["isAbsent"])});
    });
    watched.emplace(leaves.begin(), leaves.end());
  }
  ObjectAt<Run>(info[0])->SetSteps(steps, std::move(watched));
  return {};
}

Napi::Value FromText(Napi::Env env, const std::string& text) {
  return Napi::String::New(env, text);
}

Napi::Value ReadHistory(const Napi::CallbackInfo& info) {
  const std::string path = JoinPath(ToText(info[0]), kHistoryFile);
  const auto read = [path] { return ReadNotice(RepositoryFor(path), path).value_or(""); };
  return Client::StartCall(info.Env(), path, read, FromText);
}

Napi::Value WriteHistory(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto write = [run, text = ToText(info[1])] {
    run->WriteHistory(text);
    return true;
  };
  return Client::StartCall(info.Env(), run->directory(), write, FromNothing);
}

Napi::Value ReadChanges(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  const auto read = [path] {
    Repository& repository = RepositoryFor(path);
    const FileInfo directory = IsLocal(path) ? repository.Stat(JoinPath(path, ".")) : FileInfo();
    return std::vector{directory.exists() ? Concat(directory.id, "/", directory.changed_ns, "/",
                                                   directory.modified_ns)
                                          : "",
                       ReadNotice(repository, JoinPath(path, kChangesFile)).value_or("")};
  };
  return Client::StartCall(info.Env(), path, read, FromTexts);
}

Napi::Value AddMetrics(const Napi::CallbackInfo& info) {
  const std::string step = ToText(info[0]);
  const auto add = [step, text = ToText(info[1])] {
    Repository& repository = RepositoryFor(step);
    const std::string path = JoinPath(step, LateMetricsName(text));
    try {
      repository.ReplaceFile(path, AsBytes(EncodeNotice(text)), true);
    } catch (const Error& error) {
      if (error.system_error() != ENOENT) throw;
    }
    if (repository.HoldsStep(step)) return NameOf(path);
    // On a store, the file would outlive a step that was removed meanwhile.
    if (!IsLocal(step)) repository.sink().Remove(path, FileInfo::Kind::kOther);
    return std::string();
  };
  return Client::StartCall(info.Env(), step, add, FromText);
}

Napi::Object FromLateMetrics(Napi::Env env, const LateMetrics& metrics) {
  Napi::Object object = Napi::Object::New(env);
  for (const auto& [name, text] : metrics) object[name] = text;
  return object;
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
    if (!step.late_metrics.empty()) object["lateMetrics"] = FromLateMetrics(env, step.late_metrics);
    if (step.damage) object["damage"] = FromError(env, *step.damage);
    if (step.loss) object["loss"] = FromError(env, *step.loss);
    return object;
  });
}

Napi::Value ReadSteps(const Napi::CallbackInfo& info) {
  const std::string run = ToText(info[0]);
  const auto read = [run, paths = ToVector(info[1], ToText)] {
    return RepositoryFor(run).ReadSteps(run, paths);
  };
  return Client::StartCall(info.Env(), run, read, FromSteps);
}

Napi::Value FindForeignFiles(const Napi::CallbackInfo& info) {
  const std::string run = ToText(info[0]);
  const auto list = [run, steps = ToVector(info[1], ToOutline)] {
    std::vector<std::vector<std::string>> names(steps.size());
    SeveralAtOnce(steps.size(),
                  [&](size_t i) { names[i] = ListForeignFiles(RepositoryFor(run), steps[i]); });
    return names;
  };
  const auto convert = [](Napi::Env env, const std::vector<std::vector<std::string>>& all) {
    return FromVector(env, all, [&](const auto& names) { return FromTexts(env, names); });
  };
  return Client::StartCall(info.Env(), run, list, convert);
}

Napi::Value RemoveSteps(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto remove = [run, steps = ToVector(info[1], ToOutline)] {
    std::vector<Moved> set_aside = run->Remove(steps);
    run->PublishChanges();
    return set_aside;
  };
  return Client::StartCall(info.Env(), run->directory(), remove, FromMoved);
}

Napi::Value SetAside(const Napi::CallbackInfo& info) {
  const std::shared_ptr<Run> run = ObjectAt<Run>(info[0]);
  const auto move = [run, path = ToText(info[1])] {
    std::string target = run->SetAside(path);
    run->PublishChanges();
    return target;
  };
  return Client::StartCall(info.Env(), run->directory(), move, FromText);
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
  object["lateMetrics"] = FromVector(env, result.late_metrics, [&](const auto& entry) {
    Napi::Object step = Napi::Object::New(env);
    step["path"] = entry.first;
    step["texts"] = FromLateMetrics(env, entry.second);
    return step;
  });
  if (result.prune_error) object["pruneFailure"] = FromError(env, *result.prune_error);
  return object;
}

Napi::Value Retain(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  const auto late_metrics = ToVector(spec["lateMetrics"], [](Napi::Value value) {
    const auto step = value.As<Napi::Object>();
    return std::pair(ToText(step["path"]), ToSize(step["count"]));
  });
  const auto job = std::make_shared<RetentionJob>(RetentionRequest{
      .run = ObjectAt<Run>(spec["run"]),
      .mirror = spec.Get("mirror").IsUndefined() ? nullptr : ObjectAt<Run>(spec["mirror"]),
      .step = ToText(spec["step"]),
      .expired = ToVector(spec["expired"], ToOutline),
      .needed = ToVector(spec["needed"], ToText),
      .late_metrics = {late_metrics.begin(), late_metrics.end()},
      .rankings = ToVector(spec["rankings"],
                           [](Napi::Value value) {
                             const auto ranking = value.As<Napi::Object>();
                             return Ranking{ToVector(ranking["best"], ToText),
                                            ToVector(ranking["runnersUp"], ToText)};
                           }),
  });
  if (!spec.Get("after").IsUndefined())
    job->order.after = {client.operations.At(spec["after"]).job};
  return client.Start(info.Env(), {.job = job, .result = [job](Napi::Env env) {
                                     return FromRetention(env, job->result());
                                   }});
}

Napi::Value MeasureUse(const Napi::CallbackInfo& info) {
  const auto groups = ToVector(info[1], [](Napi::Value paths) { return ToVector(paths, ToText); });
  const auto measure = [groups, except = ToVector(info[2], ToText)] {
    return MeasureDiskUse(LocalFileSystem(), groups, {except.begin(), except.end()});
  };
  const auto convert = [](Napi::Env env, const std::vector<DiskUse>& uses) {
    return FromVector(env, uses, [&](const DiskUse& use) {
      Napi::Object object = Napi::Object::New(env);
      object["bytes"] = FromSize(env, use.bytes);
      object["ownBytes"] = FromSize(env, use.own_bytes);
      return object;
    });
  };
  return Client::StartCall(info.Env(), ToText(info[0]), measure, convert);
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
  Export(exports, "run", "open", OpenRun);
  Export(exports, "run", "close", CloseRun);
  Export(exports, "run", "hasWriter", HasWriter);
  Export(exports, "run", "setSteps", SetSteps);
  Export(exports, "run", "readHistory", ReadHistory);
  Export(exports, "run", "writeHistory", WriteHistory);
  Export(exports, "run", "readChanges", ReadChanges);
  Export(exports, "run", "addMetrics", AddMetrics);
  Export(exports, "run", "list", ListRun);
  Export(exports, "run", "stepExists", StepExists);
  Export(exports, "run", "readSteps", ReadSteps);
  Export(exports, "run", "findForeignFiles", FindForeignFiles);
  Export(exports, "run", "removeSteps", RemoveSteps);
  Export(exports, "run", "setAside", SetAside);
  Export(exports, "run", "retain", Retain);
  Export(exports, "run", "measureDiskUse", MeasureUse);
  Export(exports, "run", "sweep", Sweep);
}

}  // namespace tensorkeep::binding
