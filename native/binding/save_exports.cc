#include <algorithm>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "binding/trees.h"
#include "save/save_job.h"
#include "scheduler/job.h"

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
  SavePlan::Source source{
      Named<Access>(ToText(type["access"]), std::array{"copy", "inPlace", "late"})};
  source.compared_bytes = ToSize(type["comparedBytes"]);
  source.finite = FiniteCheck(ToText(type["dtype"]));
  if (const Napi::Value given = type["cast"]; !given.IsUndefined()) {
    const Cast cast = ToCast(given);
    source.conversion = {cast,
                         {ToSizes(type["shape"]), ToSizes(type["chunkShape"]), cast.from_size()}};
  }
  return source;
}

NameOfArray NamesIn(const SavePlan& plan) {
  return [&plan](size_t array) -> std::string_view { return plan.arrays()[array].name; };
}

Napi::Value CreatePlan(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const auto object = info[0].As<Napi::Object>();
  const auto replicas = object.Get("replicas").As<Napi::Object>();
  OrbaxTree::Names names;
  const auto tree = std::make_shared<const OrbaxTree>(ToOrbaxTree(object["tree"]), names);
  SavePlan::Spec spec{
      .names = std::move(names.arrays),
      .type_of = std::move(names.type_of),
      .types = ToArrayTypes(object["types"]),
      .alias_of = std::move(names.alias_of),
      .sources = ToVector(object["types"], ToSource),
      .replicas = {ToBool(replicas["parallel"]), ToSize(replicas["replicaId"]),
                   ToSize(replicas["minBytesPerSlice"]), ToSize(replicas["maxReplicas"])},
      .only_compares = !object.Get("onlyCompares").IsUndefined(),
      .ranks = ToSizes(object["ranks"]),
      .rank = ToSize(object["rank"]),
      .documents = OrbaxTree::DocumentsOf(tree),
      .threads = ToSize(object["threads"]),
      .tree = tree,
  };
  spec.placements = ToPlacements(object["placements"], spec.types);
  const auto plan = std::make_shared<const SavePlan>(std::move(spec));

  Napi::Object result = Napi::Object::New(env);
  result["bytesByDevice"] = FromVector(env, plan->bytes_by_device(), [&](const auto& entry) {
    return FromSizes(env, {entry.first, entry.second});
  });
  result["structureBytes"] = FromSize(env, SizeOfStructure(tree->tree(), NamesIn(*plan)));
  result["scalarRows"] = FromUint32s(env, names.scalar_rows);
  result["names"] = FromVector(env, names.reported, [&](const auto& leaf) {
    Napi::Object named = Napi::Object::New(env);
    named["row"] = leaf.first;
    named["name"] = leaf.second;
    return named;
  });
  result["handle"] = NewHandle(env, plan);
  return result;
}

// The memory of an array on devices. This process's shards must be cut as the plan expects.
std::vector<std::shared_ptr<Memory>> MemoriesOf(Napi::Value value, const SavePlan& plan,
                                                uint32_t array, Operation& operation) {
  const ChunkGrid& grid = plan.SourceGridOf(array);
  const std::vector<Placement::Slot>& slots = plan.PlacementOf(array)->slots();
  const bool is_late = plan.SourceOf(array).access == Access::kLate;
  const std::vector<Shard> shards =
      is_late ? std::vector<Shard>() : ToShards(value, grid.rank(), grid.item_size(), operation);
  std::vector<std::shared_ptr<Memory>> memories(slots.size());
  for (size_t next = 0, slot = 0; slot < slots.size(); ++slot) {
    if (is_late) {
      memories[slot] = operation.late.emplace_back(
          std::make_shared<LateMemory>(slots[slot].box.Elements() * grid.item_size()));
    } else if (slots[slot].rank == kEveryRank || slots[slot].rank == plan.rank()) {
      if (next == shards.size() || shards[next].box != slots[slot].box) {
        throw Error(Code::kInvalidArgument, "the shards of an array are not those of its plan");
      }
      memories[slot] = shards[next++].memory;
    }
  }
  return memories;
}

// The `snapshot` option of save().
enum class SnapshotMode { kCopy, kBorrow, kDevice };

ItemRequest ToItem(Napi::Object item, Napi::Object save, SnapshotMode snapshot,
                   Operation& operation) {
  ItemRequest request{.name = ToText(item["name"]),
                      .plan = ObjectAt<const SavePlan>(item["plan"]),
                      .sources = {.pin_buffers = ToBool(save["pinnedTransfer"])},
                      .documents = ToDocuments(item["documents"]),
                      .base = ToText(save["base"]),
                      .check_finite = !save.Get("step").IsUndefined()};
  if (snapshot == SnapshotMode::kDevice)
    request.sources.on_devices = {SharedEngine().spare_pool(), SharedEngine().PendingGpuWrites()};
  const SavePlan& plan = *request.plan;
  // The first document is the tree file from the end of its root on.
  request.documents.at(0).make_start = [held = request.plan] {
    return Concat(kTreeFileStart, EncodeStructure(held->tree()->tree(), NamesIn(*held)));
  };
  std::vector<BufferPin>* const pins =
      snapshot == SnapshotMode::kBorrow ? &operation.pins : nullptr;
  const auto sources = item.Get("sources").As<Napi::Array>();
  request.sources.host.resize(plan.arrays().size());
  for (uint32_t i = 0; i < request.sources.host.size(); ++i) {
    if (plan.PlacementOf(i) != nullptr) {
      request.sources.shards[i] = MemoriesOf(sources.Get(i), plan, i, operation);
    } else {
      request.sources.host[i] =
          MemoryOf(sources.Get(i), plan.SourceGridOf(i), plan.arrays()[i].name,
                   plan.SourceOf(i).access == Access::kInPlace ? &operation.in_place_pins : pins);
    }
  }
  return request;
}

ClusterRequest ToCluster(Napi::Object cluster) {
  ClusterRequest request{.coordinator = &Service::Named(ToText(cluster["service"])),
                         .number = ToSize(cluster["number"]),
                         .is_primary = ToBool(cluster["isPrimary"]),
                         .announcement = ToText(cluster["announcement"])};
  for (const View& part : ToVector(cluster["facts"], ToView)) request.facts += AsText(part.bytes);
  return request;
}

Napi::Value FromSaveResult(Napi::Env env, const SaveResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object["storedBytes"] = FromSize(env, result.stored_bytes);
  object["writtenBytes"] = FromSize(env, result.written_bytes);
  object["deviceSnapshotBytes"] = FromSize(env, result.device_snapshot_bytes);
  object["pinningRefused"] = result.pinning_refused;
  object["stepNotes"] = result.step_notes;
  object["announcement"] = result.announcement;
  if (result.base_error) object["baseFailure"] = FromError(env, *result.base_error);
  if (result.inherited_damage) object["inheritedDamage"] = FromError(env, *result.inherited_damage);
  object["begunMs"] = ToMilliseconds(result.until_begun);
  object["writtenMs"] = ToMilliseconds(result.until_written);
  return object;
}

// No JavaScript runs during this, so the views stay as they are found.
Napi::Value Save(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  const auto snapshot =
      Named<SnapshotMode>(ToText(spec["snapshot"]), std::array{"copy", "borrow", "device"});
  Operation operation{.views = Napi::Persistent(spec), .saves_to = ToText(spec["path"])};
  SaveRequest request{
      .path = operation.saves_to,
      .overwrite = ToBool(spec["overwrite"]),
      .level = static_cast<int>(ToSize(spec["level"])),
      .items = ToVector(spec["items"],
                        [&](Napi::Value item) {
                          return ToItem(item.As<Napi::Object>(), spec, snapshot, operation);
                        }),
      .readers = ToReaders(spec["readers"]),
  };
  if (const auto step = spec.Get("step").As<Napi::Object>(); !step.IsUndefined()) {
    if (!step.Get("run").IsUndefined()) request.run = ObjectAt<Run>(step["run"]);
    request.incremental = ToBool(step["incremental"]);
    if (request.run) {
      request.staying_step = ToText(step["stayingStep"]);
      for (ItemRequest& item : request.items)
        item.fingerprint_seed = ToText(step["fingerprintSeed"]);
    }
    request.step_documents = ToDocuments(step["documents"]);
    request.more_step_notes = ToText(step["moreNotes"]);
  }
  if (const auto cluster = spec.Get("cluster").As<Napi::Object>(); !cluster.IsUndefined())
    request.cluster = ToCluster(cluster);
  const auto job = std::make_shared<SaveJob>(RepositoryFor(operation.saves_to), std::move(request),
                                             SharedEngine().settings());
  if (!operation.late.empty()) {
    job->order.gate = {
        client.thread,
        "a save of GPU tensors, and that needs the event loop; await the earlier save first"};
  }
  if (!operation.owners.empty()) client.DetachFirst(info.Env());
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromSaveResult(env, job->result()); };
  return client.Start(info.Env(), std::move(operation));
}

Napi::Value Supply(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  Operation& operation = client.operations.At(info[0]);
  client.DetachFirst(info.Env());
  const std::vector<View> views = ToVector(info[1], ToView);
  const auto late = std::exchange(operation.late, {});
  const auto size_of = [](const View& view) { return view.bytes.size(); };
  if (!std::ranges::equal(views, late, {}, size_of, &Memory::size)) {
    SharedEngine().Abort(*operation.job,
                         Error(Code::kIo, "a GPU buffer was unmapped before it was read"));
    return {};
  }
  for (size_t i = 0; i < views.size(); ++i) {
    operation.in_place_pins.push_back(PinBuffer(views[i].buffer));
    late[i]->Set(views[i].bytes.data());
  }
  SharedEngine().OpenGate(*operation.job);
  return {};
}

}  // namespace

void ExportSaves(Napi::Object exports) {
  Export(exports, "save", "plan", CreatePlan);

  Export(exports, "save", "start", Save);
  Export(exports, "save", "supply", Supply);
}

}  // namespace tensorkeep::binding
