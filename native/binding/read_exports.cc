#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "binding/files.h"
#include "binding/trees.h"
#include "codec/crc32c.h"
#include "commit/repository.h"
#include "restore/compare_job.h"
#include "restore/packed_memory.h"
#include "restore/read_job.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep::binding {
namespace {

Napi::Array FromDamage(Napi::Env env, const std::vector<Damage>& damage) {
  return FromVector(env, damage, [&](const Damage& entry) {
    Napi::Object object = Napi::Object::New(env);
    object["file"] = entry.file;
    object["failure"] = FromError(env, entry.error);
    if (entry.array) object["array"] = *entry.array;
    if (entry.is_of_cast) object["isOfCast"] = true;
    return object;
  });
}

// A FileHead is the file that a path names, with its first bytes.
struct FileHead {
  std::string name;
  FileSet::Found found;
  std::string bytes;
};

FileHead ReadHead(FileSet& files, const std::string& name, size_t most) {
  const FileSet::Found found = files.Add(name);
  const uint64_t size = found.info.kind == FileInfo::Kind::kOther ? found.info.size : 0;
  return {name, found, ReadSpan(files, found.number, 0, std::min<uint64_t>(most, size))};
}

struct Opened {
  std::shared_ptr<OpenCheckpoint> checkpoint;
  std::optional<TreeFile> tree_file;
  std::optional<FileHead> head;
};

Opened OpenAndDecode(const std::string& path, Caching caching, size_t head_bytes) {
  Opened opened{std::make_shared<OpenCheckpoint>(ReadCheckpoint(SourceFor(path), path, caching))};
  if (opened.checkpoint->kind == OpenCheckpoint::Kind::kFile && head_bytes > 0)
    opened.head = ReadHead(*opened.checkpoint->files, std::string(NameOf(path)), head_bytes);
  const std::string text = std::move(opened.checkpoint->tree);
  if (text.empty()) return opened;
  const ArrayIndex& index = opened.checkpoint->index;
  opened.tree_file = DecodeTreeFile(text, [&](std::string_view name) -> std::optional<StoredLeaf> {
    const std::optional<uint32_t> array = index.names.Find(name);
    return array ? std::optional(StoredLeaf{*array, index.arrays[*array].type}) : std::nullopt;
  });
  return opened;
}

Napi::Object FromOpened(Napi::Env env, const Opened& opened) {
  const OpenCheckpoint& checkpoint = *opened.checkpoint;
  const ArrayIndex& index = checkpoint.index;
  auto document_of = Napi::Uint32Array::New(env, index.arrays.size());
  auto stored_sizes = Napi::Float64Array::New(env, index.arrays.size());
  for (size_t i = 0; i < index.arrays.size(); ++i) document_of[i] = index.arrays[i].type;
  for (const StoredChunk& chunk : index.chunks)
    stored_sizes[chunk.array] += static_cast<double>(chunk.length);
  Napi::Array documents = Napi::Array::New(env, index.documents.size());
  for (uint32_t i = 0; i < index.documents.size(); ++i)
    documents[i] = FromText(env, index.documents[i]);
  Napi::Object object = Napi::Object::New(env);
  object["kind"] = std::array{"own", "directory", "file"}.at(static_cast<size_t>(checkpoint.kind));
  if (opened.tree_file) object["treeFile"] = FromTreeFile(env, *opened.tree_file);
  if (opened.head) {
    Napi::Object head = Napi::Object::New(env);
    head["file"] = FromFound(env, opened.head->name, opened.head->found);
    head["bytes"] = FromBytes(env, opened.head->bytes);
    object["head"] = head;
  }
  object["stepText"] = FromBytes(env, checkpoint.step_text);
  object["documents"] = documents;
  object["documentOf"] = document_of;
  object["storedSizes"] = stored_sizes;
  object["storedBytes"] = FromSize(env, checkpoint.stored_bytes);
  object["damage"] = FromDamage(env, checkpoint.damage);
  object["handle"] = NewHandle(env, opened.checkpoint);
  return object;
}

Napi::Value Open(const Napi::CallbackInfo& info) {
  const std::string path = ToText(info[0]);
  std::vector<std::shared_ptr<Job>> saves;
  for (const auto& [handle, operation] : Client::Of(info.Env()).operations.items()) {
    if (operation.saves_to == path) saves.push_back(operation.job);
  }
  const Caching caching = ToBool(info[1]) ? Caching::kDirect : Caching::kDirectUnlessCached;
  const size_t head_bytes = info[2].IsUndefined() ? 0 : ToSize(info[2]);
  const auto open = [=] { return OpenAndDecode(path, caching, head_bytes); };
  return Client::StartCall(info.Env(), path, open, FromOpened, std::move(saves));
}

// Returns the numbers of the views that have a byte in common with another.
Napi::Value FindOverlaps(const Napi::CallbackInfo& info) {
  struct Range {
    uintptr_t start;
    uintptr_t end;
    uint32_t number;
  };
  uint32_t next = 0;
  std::vector<Range> ranges = ToVector(info[0], [&](Napi::Value view) {
    const Bytes bytes = ToView(view).bytes;
    const auto start = reinterpret_cast<uintptr_t>(bytes.data());
    return Range{start, start + bytes.size(), next++};
  });
  std::erase_if(ranges, [](const Range& range) { return range.start == range.end; });
  std::ranges::sort(ranges, {}, &Range::start);
  std::vector<uint32_t> found;
  for (size_t i = 1, furthest = 0; i < ranges.size(); ++i) {
    if (ranges[i].start < ranges[furthest].end)
      found.insert(found.end(), {ranges[furthest].number, ranges[i].number});
    if (ranges[i].end > ranges[furthest].end) furthest = i;
  }
  return FromUint32s(info.Env(), found);
}

// Returns the index of the first object with a named key, or -1; or nothing if it cannot tell.
Napi::Value FindProperties(const Napi::CallbackInfo& info) {
  const auto objects = info[0].As<Napi::Array>();
  for (uint32_t i = 0, count = objects.Length(); i < count; ++i) {
    const std::optional<bool> has_keys = HasNamedKeys(objects.Get(i).As<Napi::Object>());
    if (!has_keys) return {};
    if (*has_keys) return Napi::Number::New(info.Env(), i);
  }
  return Napi::Number::New(info.Env(), -1);
}

// The entries of the owner that this returns leave the cache when it is released.
Napi::Value NewCacheOwner(const Napi::CallbackInfo& info) {
  static std::atomic<uint64_t> last_owner = 0;
  const auto erase = [](const uint64_t* owner) {
    SharedEngine().EraseCached(*owner);
    delete owner;
  };
  return NewHandle(info.Env(), std::shared_ptr<void>(new uint64_t(++last_owner), erase));
}

CacheUse ToCacheUse(Napi::Value value) {
  if (value.IsUndefined()) return {};
  const auto use = value.As<Napi::Object>();
  return {*static_cast<const uint64_t*>(ObjectAt<void>(use["owner"]).get()),
          ToBool(use["readsAhead"])};
}

// Null unless the target's only shard has `rows`.
std::shared_ptr<const Rows> ToRows(Napi::Value shards, const ReadTarget& target,
                                   const ChunkGrid& grid) {
  if (target.shards.size() != 1) return nullptr;
  const Napi::Value rows = shards.As<Napi::Array>().Get(0U).As<Napi::Object>()["rows"];
  if (rows.IsUndefined()) return nullptr;
  const auto indices = rows.As<Napi::Float64Array>();
  std::vector<size_t> shape = grid.whole().shape;
  const size_t length = std::exchange(shape.at(0), indices.ElementLength());
  if (target.shards[0].box.shape != shape || target.shards[0].memory->device() != nullptr)
    throw Error(Code::kInvalidArgument, "the rows do not fit their memory");
  return std::make_shared<Rows>(std::span(indices.Data(), shape[0]), length);
}

// Returns nothing if the cache has served the read at once.
Napi::Value Read(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto spec = info[0].As<Napi::Object>();
  ReadRequest request{.checkpoint = ObjectAt<OpenCheckpoint>(spec["checkpoint"]),
                      .past_damage = ToBool(spec["pastDamage"]),
                      .fresh_targets = ToBool(spec["freshTargets"]),
                      .cache = ToCacheUse(spec["cache"])};
  if (!spec.Get("held").IsUndefined()) request.held = ObjectAt<HeldChunks>(spec["held"]);
  const auto targets = spec.Get("targets").As<Napi::Array>();
  const auto casts = spec.Get("casts").As<Napi::Array>();

  const uint32_t cast_count = casts.Length();
  const Napi::Value undefined = info.Env().Undefined();
  request.targets.reserve(targets.Length());
  Operation operation;
  operation.views = Napi::Persistent(targets.As<Napi::Object>());
  const ArrayIndex& index = request.checkpoint->index;
  for (uint32_t next = 0; const uint32_t i : ToUint32s(spec["arrays"])) {
    const Napi::Value cast = next < cast_count ? casts.Get(next) : undefined;
    const Napi::Value value = targets.Get(next++);
    const ChunkGrid& grid = index.types.at(index.arrays.at(i).type).grid;
    ReadTarget& target = request.targets.emplace_back(ReadTarget{i});
    if (!cast.IsUndefined()) target.cast = ToCast(cast);
    if (target.cast && target.cast->from_size() != grid.item_size()) {
      throw Error(Code::kInvalidArgument, "a cast does not start from the stored dtype");
    }
    const size_t item_size = target.ItemSizeOf(grid);
    if (value.IsArray()) {
      target.shards = ToShards(value, grid.rank(), item_size, operation);
      target.rows = ToRows(value, target, grid);
    } else if (target.cast) {
      const ChunkGrid cast_grid(grid.whole().shape, std::vector<size_t>(grid.rank(), 1), item_size);
      target.data = MemoryOf(value, cast_grid, index.NameOf(i), &operation.pins);
    } else if (!value.IsUndefined()) {
      target.data = MemoryOf(value, grid, index.NameOf(i), &operation.pins);
    }
  }
  if (request.cache.owner != 0 && TryToReadCached(request, SharedEngine())) return {};
  const auto job = std::make_shared<ReadJob>(std::move(request));
  operation.job = job;
  operation.result = [job](Napi::Env env) { return FromDamage(env, job->damage()); };
  return client.Start(info.Env(), std::move(operation));
}

Napi::Value Compare(const Napi::CallbackInfo& info) {
  const auto job = std::make_shared<CompareJob>(
      CompareJob::Checkpoints{ObjectAt<OpenCheckpoint>(info[0]), ObjectAt<OpenCheckpoint>(info[1])},
      ToUint32s(info[2]));
  Operation operation{job};
  operation.result = [job](Napi::Env env) {
    return FromVector(env, job->Differing(),
                      [&](const std::vector<size_t>& chunks) { return FromSizes(env, chunks); });
  };
  return Client::Of(info.Env()).Start(info.Env(), std::move(operation));
}

Napi::Value TrackChunks(const Napi::CallbackInfo& info) {
  return NewHandle(info.Env(), std::make_shared<HeldChunks>());
}

Napi::Value DiscardView(const Napi::CallbackInfo& info) {
  const MutableBytes pages = PagesIn(ToView(info[0]).bytes);
  if (!pages.empty()) DiscardPages(pages);
  return {};
}

Napi::Value AdjustExternalMemory(const Napi::CallbackInfo& info) {
  Napi::MemoryManagement::AdjustExternalMemory(info.Env(), info[0].As<Napi::Number>().Int64Value());
  return {};
}

Napi::Value ChecksumView(const Napi::CallbackInfo& info) {
  return FromSize(info.Env(), Crc32c(ToView(info[0]).bytes));
}

Napi::Value CombineChecksums(const Napi::CallbackInfo& info) {
  const auto number = [&](size_t i) { return static_cast<uint32_t>(ToSize(info[i])); };
  return FromSize(info.Env(), CombineCrc32c(number(0), number(1), number(2)));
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
  Export(exports, "checkpoint", "open", Open);

  Export(exports, "checkpoint", "read", Read);
  Export(exports, "checkpoint", "trackChunks", TrackChunks);
  Export(exports, "checkpoint", "newCacheOwner", NewCacheOwner);
  Export(exports, "checkpoint", "compare", Compare);
  Export(exports, "view", "findOverlaps", FindOverlaps);
  Export(exports, "view", "findProperties", FindProperties);
  Export(exports, "view", "discard", DiscardView);
  Export(exports, "view", "adjustExternalMemory", AdjustExternalMemory);
  Export(exports, "view", "crc32c", ChecksumView);
  Export(exports, "view", "combineCrc32c", CombineChecksums);
  Export(exports, "view", "cast", CastView);
  Export(exports, "output", "packInto", PackIntoPart);
}

}  // namespace tensorkeep::binding
