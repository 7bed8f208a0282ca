#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "engine/call_job.h"
#include "engine/read_job.h"
#include "engine/save_job.h"

namespace tensorkeep::binding {
namespace {

// The memory of a view that must have the size of `grid`'s array, pinned if `pins` is given.
uint8_t* MemoryOf(Napi::Value value, const ChunkGrid& grid, std::string_view name,
                  std::vector<BufferPin>* pins) {
  const View view = ToView(value);
  if (view.bytes.size() != grid.array_bytes()) {
    throw Error(Code::kInvalidArgument,
                Concat("the buffer of ", name, " should have ", grid.array_bytes(),
                       " bytes but has ", view.bytes.size(), "; it was detached or resized"));
  }
  if (pins != nullptr) pins->push_back(PinBuffer(view.buffer));
  return view.bytes.data();
}

Napi::Value CreatePlan(const Napi::CallbackInfo& info) {
  const auto spec = info[0].As<Napi::Object>();
  std::vector<std::string> names;
  const std::string_view joined = AsText(ToView(spec["names"]).bytes);
  for (std::string_view rest = joined; !rest.empty();) names.emplace_back(TakeUntil(rest, '\0'));
  auto plan = std::make_shared<const SavePlan>(
      ToArrayTypes(spec["types"]), std::move(names), ToUint32s(spec["typeOf"]),
      ToDocuments(spec["documents"]), SharedEngine().settings().threads);
  return FromSize(info.Env(), Client::Of(info.Env()).plans.Add(std::move(plan)));
}

Napi::Value DropPlan(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).plans.items().erase(info[0].As<Napi::Number>().Uint32Value());
  return {};
}

Napi::Value Save(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  SaveRequest request{.path = ToText(spec["path"]),
                      .overwrite = ToBool(spec["overwrite"]),
                      .level = static_cast<int>(ToSize(spec["level"])),
                      .plan = client.plans.At(spec["plan"]),
                      .documents = ToDocuments(spec["documents"])};
  const bool borrow = ToBool(spec["borrow"]);
  const auto views = spec.Get("views").As<Napi::Array>();

  // No JavaScript runs from here on, so the views stay as they are found.
  Operation operation;
  if (borrow) operation.views = Napi::Persistent(views.As<Napi::Object>());
  request.sources.reserve(request.plan->arrays().size());
  for (uint32_t i = 0; const NamedArray& array : request.plan->arrays()) {
    request.sources.push_back(
        MemoryOf(views.Get(i++), array.type->grid, array.name, borrow ? &operation.pins : nullptr));
  }
  const auto job =
      std::make_shared<SaveJob>(LocalStorage(), std::move(request), SharedEngine().settings());
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromSize(env, job->stored_bytes()); };
  const uint32_t handle = client.Start(info.Env(), std::move(operation));
  if (!borrow) SharedEngine().WaitUntilReleased(job);
  return FromSize(info.Env(), handle);
}

Napi::Value Open(const Napi::CallbackInfo& info) {
  const auto checkpoint = std::make_shared<OpenCheckpoint>();
  Operation operation;
  operation.job = std::make_shared<CallJob>(
      [checkpoint, path = ToText(info[0])] { *checkpoint = ReadCheckpoint(LocalStorage(), path); });
  operation.result = [checkpoint](Napi::Env env) {
    Napi::Object object = FromCheckpoint(env, *checkpoint);
    object["handle"] = Client::Of(env).checkpoints.Add(checkpoint);
    return object;
  };
  return FromSize(info.Env(), Client::Of(info.Env()).Start(info.Env(), std::move(operation)));
}

Napi::Value Close(const Napi::CallbackInfo& info) {
  Client::Of(info.Env()).checkpoints.items().erase(info[0].As<Napi::Number>().Uint32Value());
  return {};
}

Napi::Value Read(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  ReadRequest request{.checkpoint = client.checkpoints.At(spec["checkpoint"]),
                      .types = ToArrayTypes(spec["types"]),
                      .past_damage = ToBool(spec["pastDamage"]),
                      .fresh_targets = ToBool(spec["freshTargets"])};
  const auto views = spec.Get("views").As<Napi::Array>();

  Operation operation;
  operation.views = Napi::Persistent(views.As<Napi::Object>());
  for (uint32_t i = 0; const StoredArray& array : request.checkpoint->index.arrays) {
    const Napi::Value view = views.Get(i);
    const ChunkGrid& grid = request.types.at(array.document).grid;
    request.targets.push_back(
        {i++, view.IsUndefined() ? nullptr : MemoryOf(view, grid, array.name, &operation.pins)});
  }
  const auto job = std::make_shared<ReadJob>(std::move(request));
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromDamage(env, job->damage()); };
  return FromSize(info.Env(), client.Start(info.Env(), std::move(operation)));
}

}  // namespace

void ExportCheckpoints(Napi::Object exports) {
  Export(exports, "createPlan", CreatePlan);
  Export(exports, "dropPlan", DropPlan);
  Export(exports, "save", Save);
  Export(exports, "open", Open);
  Export(exports, "close", Close);
  Export(exports, "read", Read);
}

}  // namespace tensorkeep::binding
