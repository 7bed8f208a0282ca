#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "commit/repository.h"
#include "restore/packed_memory.h"
#include "restore/read_job.h"

namespace tensorkeep::binding {
namespace {

Napi::Array FromDamage(Napi::Env env, const std::vector<Damage>& damage) {
  return FromVector(env, damage, [&](const Damage& entry) {
    Napi::Object object = Napi::Object::New(env);
    object["file"] = entry.file;
    object["failure"] = FromError(env, entry.error);
    if (entry.array) object["array"] = *entry.array;
    return object;
  });
}

Napi::Object FromCheckpoint(Napi::Env env, const OpenCheckpoint& checkpoint) {
  const std::vector<StoredArray>& arrays = checkpoint.index.arrays;
  std::string names;
  auto document_of = Napi::Uint32Array::New(env, arrays.size());

  auto stored_sizes = Napi::Float64Array::New(env, arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    names.append(arrays[i].name).push_back('\0');
    document_of[i] = arrays[i].type;

    for (const StoredChunk& chunk : arrays[i].chunks)
      stored_sizes[i] += static_cast<double>(chunk.length);
  }
  Napi::Object object = Napi::Object::New(env);
  object["kind"] = std::array{"own", "directory", "file"}.at(static_cast<size_t>(checkpoint.kind));
  object["tree"] = FromBytes(env, checkpoint.tree);
  object["stepText"] = FromBytes(env, checkpoint.step_text);
  object["names"] = names;
  object["documents"] = FromVector(env, checkpoint.index.documents, std::identity());
  object["documentOf"] = document_of;

  object["storedSizes"] = stored_sizes;
  object["storedBytes"] = FromSize(env, checkpoint.stored_bytes);
  object["damage"] = FromDamage(env, checkpoint.damage);
  return object;
}

Napi::Value Open(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  std::vector<std::shared_ptr<Job>> saves;
  for (const auto& [handle, operation] : Client::Of(info.Env()).operations.items()) {
    if (operation.saves_to == path) saves.push_back(operation.job);
  }
  const Caching caching = ToBool(info[1]) ? Caching::kDirect : Caching::kDirectUnlessCached;
  const auto open = [path, caching] {
    return std::make_shared<OpenCheckpoint>(ReadCheckpoint(SourceFor(path), path, caching));
  };
  const auto convert = [](Napi::Env env, const std::shared_ptr<OpenCheckpoint>& checkpoint) {
    Napi::Object object = FromCheckpoint(env, *checkpoint);
    object["handle"] = NewHandle(env, checkpoint);
    return object;
  };
  return Client::StartCall(info.Env(), path, open, convert, std::move(saves));
}

Napi::Value Read(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  ReadRequest request{.checkpoint = ObjectAt<OpenCheckpoint>(spec["checkpoint"]),
                      .past_damage = ToBool(spec["pastDamage"]),
                      .fresh_targets = ToBool(spec["freshTargets"])};
  const auto targets = spec.Get("targets").As<Napi::Array>();
  const auto casts = spec.Get("casts").As<Napi::Array>();

  const uint32_t cast_count = casts.Length();
  const Napi::Value undefined = info.Env().Undefined();
  request.targets.reserve(targets.Length());
  Operation operation;
  operation.views = Napi::Persistent(targets.As<Napi::Object>());
  const std::vector<StoredArray>& arrays = request.checkpoint->index.arrays;
  for (uint32_t next = 0; const uint32_t i : ToUint32s(spec["arrays"])) {
    const Napi::Value cast = next < cast_count ? casts.Get(next) : undefined;
    const Napi::Value value = targets.Get(next++);
    const ChunkGrid& grid = request.checkpoint->index.types.at(arrays.at(i).type).grid;
    ReadTarget& target = request.targets.emplace_back(ReadTarget{i});
    if (!cast.IsUndefined()) target.cast = ToCast(cast);
    if (target.cast && target.cast->from_size() != grid.item_size()) {
      throw Error(Code::kInvalidArgument, "a cast does not start from the stored dtype");
    }
    const size_t item_size = target.cast ? target.cast->to_size() : grid.item_size();
    if (value.IsArray()) {
      target.shards = ToShards(value, grid.rank(), item_size, operation);
    } else if (target.cast) {
      const ChunkGrid cast_grid(grid.whole().shape, std::vector<size_t>(grid.rank(), 1), item_size);
      target.data = MemoryOf(value, cast_grid, arrays[i].name, &operation.pins);
    } else if (!value.IsUndefined()) {
      target.data = MemoryOf(value, grid, arrays[i].name, &operation.pins);
    }
  }
  const auto job = std::make_shared<ReadJob>(std::move(request));
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromDamage(env, job->damage()); };
  return client.Start(info.Env(), std::move(operation));
}

Napi::Value CastView(const Napi::CallbackInfo& info) {
  const Cast cast = ToCast(info[0]);
  const Bytes from = ToView(info[1]).bytes;
  const MutableBytes to = ToView(info[2]).bytes;
  const size_t count = from.size() / cast.from_size();
  if (count * cast.from_size() != from.size() || count * cast.to_size() != to.size()) {
    throw Error(Code::kInvalidArgument, "the two arrays differ in their number of elements");
  }
  if (std::less()(from.data(), to.data() + to.size()) &&
      std::less<const uint8_t*>()(to.data(), from.data() + from.size())) {
    cast.Run(std::vector(from.begin(), from.end()).data(), to.data(), count);
  } else {
    cast.Run(from.data(), to.data(), count);
  }
  return {};
}

Napi::Value PackIntoPart(const Napi::CallbackInfo& info) {
  return NewHandle(info.Env(), DeviceMemory(PackInto(MemoryAt(info[0]).memory(), ToSize(info[1]))));
}

}  // namespace

void ExportReads(Napi::Object exports) {
  Export(exports, "open", Open);

  Export(exports, "read", Read);
  Export(exports, "cast", CastView);
  Export(exports, "packInto", PackIntoPart);
}

}  // namespace tensorkeep::binding
