#include <algorithm>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "engine/save_job.h"

namespace tensorkeep::binding {
namespace {

std::map<uint32_t, Placement> ToPlacements(Napi::Value array, std::span<const ArrayType> types) {
  std::map<uint32_t, Placement> placements;
  for (uint32_t type = 0; type < types.size(); ++type) {
    const Napi::Value slots = array.As<Napi::Array>().Get(type);
    if (slots.IsUndefined()) continue;
    placements.emplace(type, ToVector(slots, [&](Napi::Value slot) {
                         return Placement::Slot{ToBox(slot, types[type].grid.rank()),
                                                ToSize(slot.As<Napi::Object>()["device"])};
                       }));
  }
  return placements;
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
      .replicas = {ToBool(replicas["parallel"]), ToSize(replicas["replicaId"]),
                   ToSize(replicas["minBytesPerSlice"]), ToSize(replicas["maxReplicas"])},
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
  result["handle"] = Client::Of(env).plans.Add(plan);
  return result;
}

Napi::Value DropPlan(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).plans.Remove(info[0]);
  return {};
}

// The memory of an array on devices, which must be cut as the plan expects.
std::vector<std::shared_ptr<Memory>> MemoriesOf(Napi::Value value, const ChunkGrid& grid,
                                                const Placement& placement, Operation& operation) {
  std::vector<Shard> shards = ToShards(value, grid.rank(), grid.item_size(), operation);
  if (!std::ranges::equal(shards, placement.slots(), {}, &Shard::box, &Placement::Slot::box)) {
    throw Error(Code::kInvalidArgument, "the shards of an array are not those of its plan");
  }
  std::vector<std::shared_ptr<Memory>> memories;
  memories.reserve(shards.size());
  for (Shard& shard : shards) memories.push_back(std::move(shard.memory));
  return memories;
}

ItemRequest ToItem(Napi::Object item, Napi::Object save, Operation& operation) {
  ItemRequest request{.name = ToText(item["name"]),
                      .plan = Client::Of(item.Env()).plans.At(item["plan"]),
                      .sources = {.compare_replicas = ToBool(save["checkReplicas"]),
                                  .pin_buffers = ToBool(save["pinnedTransfer"])},
                      .documents = ToDocuments(item["documents"])};
  std::vector<BufferPin>* const pins = ToBool(save["borrow"]) ? &operation.pins : nullptr;
  const auto sources = item.Get("sources").As<Napi::Array>();
  request.sources.host.resize(request.plan->arrays().size());
  for (uint32_t i = 0; i < request.sources.host.size(); ++i) {
    const NamedArray& array = request.plan->arrays()[i];
    if (const Placement* placement = request.plan->PlacementOf(i)) {
      request.sources.shards[i] =
          MemoriesOf(sources.Get(i), array.type->grid, *placement, operation);
    } else {
      request.sources.host[i] = MemoryOf(sources.Get(i), array.type->grid, array.name, pins);
    }
  }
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
    request.run = client.runs.At(step["run"]);
    request.incremental = ToBool(step["incremental"]);
    request.step_documents = ToDocuments(step["documents"]);
  }
  Storage& storage = StorageFor(request.path);
  const auto job =
      std::make_shared<SaveJob>(storage, std::move(request), SharedEngine().settings());
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromSaveResult(env, job->result()); };
  const uint32_t handle = client.Start(info.Env(), std::move(operation));
  if (!borrow) SharedEngine().WaitUntilReleased(job);
  return FromSize(info.Env(), handle);
}

}  // namespace

void ExportSaves(Napi::Object exports) {
  Export(exports, "createPlan", CreatePlan);
  Export(exports, "dropPlan", DropPlan);
  Export(exports, "save", Save);
}

}  // namespace tensorkeep::binding
