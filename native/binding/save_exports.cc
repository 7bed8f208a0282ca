#include <algorithm>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "save/save_job.h"
#include "scheduler/service_task.h"

namespace tensorkeep::binding {
namespace {

std::map<uint32_t, Placement> ToPlacements(Napi::Value array, std::span<const ArrayType> types) {
  std::map<uint32_t, Placement> placements;
  for (uint32_t type = 0; type < types.size(); ++type) {
    const Napi::Value slots = array.As<Napi::Array>().Get(type);
    if (slots.IsUndefined()) continue;
    placements.emplace(type, ToVector(slots, [&](Napi::Value slot) {
                         const Napi::Value rank = slot.As<Napi::Object>()["rank"];
                         return Placement::Slot{ToBox(slot, types[type].grid.rank()),
                                                ToSize(slot.As<Napi::Object>()["device"]),
                                                rank.IsUndefined() ? kEveryRank : ToSize(rank)};
                       }));
  }
  return placements;
}

SavePlan::Source ToSource(Napi::Value value) {
  const auto type = value.As<Napi::Object>();
  SavePlan::Source source{.held = ToBool(type["held"])};
  if (const Napi::Value given = type["cast"]; !given.IsUndefined()) {
    const Cast cast = ToCast(given);
    source.conversion = {cast,
                         {ToSizes(type["shape"]), ToSizes(type["chunkShape"]), cast.from_size()}};
  }
  return source;
}

Napi::Value CreatePlan(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const auto object = info[0].As<Napi::Object>();
  const auto replicas = object.Get("replicas").As<Napi::Object>();
  const std::span<const uint32_t> type_of = ToUint32s(object["typeOf"]);
  const std::span<const uint32_t> alias_of = ToUint32s(object["aliasOf"]);
  SavePlan::Spec spec{
      .type_of = {type_of.begin(), type_of.end()},
      .types = ToArrayTypes(object["types"]),
      .alias_of = {alias_of.begin(), alias_of.end()},
      .sources = ToVector(object["types"], ToSource),
      .replicas = {ToBool(replicas["parallel"]), ToSize(replicas["replicaId"]),
                   ToSize(replicas["minBytesPerSlice"]), ToSize(replicas["maxReplicas"])},
      .ranks = ToSizes(object["ranks"]),
      .rank = ToSize(object["rank"]),
      .documents = ToDocuments(object["documents"]),
      .threads = SharedEngine().settings().threads,
  };
  spec.placements = ToPlacements(object["placements"], spec.types);
  for (std::string_view rest = AsText(ToView(object["names"]).bytes); !rest.empty();) {
    spec.names.emplace_back(TakeUntil(rest, '\0'));
  }
  const auto plan = std::make_shared<const SavePlan>(std::move(spec));

  Napi::Object result = Napi::Object::New(env);
  result["bytesByDevice"] = FromVector(env, plan->bytes_by_device(), [&](const auto& entry) {
    return FromSizes(env, {entry.first, entry.second});
  });
  size_t staged = 0;
  for (const Batch& batch : plan->batches())
    staged += batch.held ? 0 : RoundUp(batch.staged_bytes, Arena::kGranule);
  result["stagedBytes"] = FromSize(env, staged);
  result["handle"] = Client::Of(env).plans.Add(plan);
  return result;
}

Napi::Value DropPlan(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).plans.Remove(info[0]);
  return {};
}

// The memory of an array on devices. This process's shards must be cut as the plan expects.
std::vector<std::shared_ptr<Memory>> MemoriesOf(Napi::Value value, const SavePlan& plan,
                                                uint32_t array, Operation& operation) {
  const ChunkGrid& grid = plan.SourceGridOf(array);
  const std::vector<Placement::Slot>& slots = plan.PlacementOf(array)->slots();
  const bool is_late = plan.SourceOf(array).held;
  const std::vector<Shard> shards =
      is_late ? std::vector<Shard>() : ToShards(value, grid.rank(), grid.item_size(), operation);
  std::vector<std::shared_ptr<Memory>> memories(slots.size());
  for (size_t next = 0, slot = 0; slot < slots.size(); ++slot) {
    if (is_late) {
      if (!operation.late) operation.late = std::make_shared<LateMemory>();
      memories[slot] = operation.late->Expect(slots[slot].box.Elements() * grid.item_size());
    } else if (slots[slot].rank == kEveryRank || slots[slot].rank == plan.rank()) {
      if (next == shards.size() || shards[next].box != slots[slot].box) {
        throw Error(Code::kInvalidArgument, "the shards of an array are not those of its plan");
      }
      memories[slot] = shards[next++].memory;
    }
  }
  return memories;
}

ItemRequest ToItem(Napi::Object item, Napi::Object save, Operation& operation) {
  ItemRequest request{.name = ToText(item["name"]),
                      .plan = Client::Of(item.Env()).plans.At(item["plan"]),
                      .sources = {.compare_replicas = ToBool(save["checkReplicas"]),
                                  .pin_buffers = ToBool(save["pinnedTransfer"])},
                      .documents = ToDocuments(item["documents"])};
  const SavePlan& plan = *request.plan;
  std::vector<BufferPin>* const pins = ToBool(save["borrow"]) ? &operation.pins : nullptr;
  const auto sources = item.Get("sources").As<Napi::Array>();
  request.sources.host.resize(plan.arrays().size());
  for (uint32_t i = 0; i < request.sources.host.size(); ++i) {
    if (plan.PlacementOf(i) != nullptr) {
      request.sources.shards[i] = MemoriesOf(sources.Get(i), plan, i, operation);
    } else {
      request.sources.host[i] =
          MemoryOf(sources.Get(i), plan.SourceGridOf(i), plan.arrays()[i].name,
                   plan.SourceOf(i).held ? &operation.held : pins);
    }
  }
  return request;
}

ClusterRequest ToCluster(Napi::Object cluster) {
  ClusterRequest request{.coordinator = &Service::Named(ToText(cluster["service"])),
                         .number = ToSize(cluster["number"]),
                         .is_primary = ToBool(cluster["isPrimary"])};
  for (const View& part : ToVector(cluster["facts"], ToView)) request.facts += AsText(part.bytes);
  return request;
}

Napi::Value FromSaveResult(Napi::Env env, const SaveResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object["storedBytes"] = FromSize(env, result.stored_bytes);
  object["writtenBytes"] = FromSize(env, result.written_bytes);
  object["pinningRefused"] = result.pinning_refused;
  object["begunMs"] = ToMilliseconds(result.until_begun);
  object["writtenMs"] = ToMilliseconds(result.until_written);
  return object;
}

// No JavaScript runs during this, so the views stay as they are found.
Napi::Value Save(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  const bool borrow = ToBool(spec["borrow"]);
  Operation operation;
  if (borrow) operation.views = Napi::Persistent(spec);
  SaveRequest request{
      .path = ToText(spec["path"]),
      .overwrite = ToBool(spec["overwrite"]),
      .level = static_cast<int>(ToSize(spec["level"])),
      .items = ToVector(
          spec["items"],
          [&](Napi::Value item) { return ToItem(item.As<Napi::Object>(), spec, operation); }),
  };
  if (const auto step = spec.Get("step").As<Napi::Object>(); !step.IsUndefined()) {
    if (!step.Get("run").IsUndefined()) request.run = client.runs.At(step["run"]);
    request.incremental = ToBool(step["incremental"]);
    request.step_documents = ToDocuments(step["documents"]);
  }
  if (const auto cluster = spec.Get("cluster").As<Napi::Object>(); !cluster.IsUndefined())
    request.cluster = ToCluster(cluster);
  request.late = operation.late;
  Storage& storage = StorageFor(request.path);
  const auto job =
      std::make_shared<SaveJob>(storage, std::move(request), SharedEngine().settings());
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromSaveResult(env, job->result()); };
  const uint32_t handle = client.Start(info.Env(), std::move(operation));
  if (!borrow) SharedEngine().WaitUntilReleased(job);
  return FromSize(info.Env(), handle);
}

Napi::Value Supply(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  Operation& operation = client.operations.At(info[0]);
  if (!operation.late) throw Error(Code::kInvalidArgument, "the save expects no more memory");
  if (info[1].IsString()) {
    operation.late->Fail(Error(CodeNamed(ToText(info[1])), ToText(info[2])));
    return {};
  }
  client.DetachFirst(info.Env());
  operation.late->Supply(ToVector(info[1], [&](Napi::Value value) {
    const View view = ToView(value);
    operation.held.push_back(PinBuffer(view.buffer));
    return Bytes(view.bytes);
  }));
  return {};
}

Napi::Value Ask(const Napi::CallbackInfo& info) {
  const auto texts = std::make_shared<std::vector<std::string>>();
  ServiceRequest request{
      ToText(info[1]), ToVector(info[2], ToText),
      ToVector(info[3], [](Napi::Value value) { return static_cast<double>(ToSize(value)); })};
  Operation operation;
  operation.job = std::make_shared<CallJob>(ServiceTask(
      Service::Named(ToText(info[0])),
      [request = std::move(request)] { return ServiceRequest(request); },
      [texts](ServiceOutcome outcome) {
        *texts = std::move(outcome.reply.texts);
        return outcome.error;
      }));
  operation.result = [texts](Napi::Env env) { return FromVector(env, *texts, std::identity()); };
  return FromSize(info.Env(), Client::Of(info.Env()).Start(info.Env(), std::move(operation)));
}

}  // namespace

void ExportSaves(Napi::Object exports) {
  Export(exports, "createPlan", CreatePlan);
  Export(exports, "dropPlan", DropPlan);
  Export(exports, "save", Save);
  Export(exports, "supply", Supply);
  Export(exports, "ask", Ask);
}

}  // namespace tensorkeep::binding
