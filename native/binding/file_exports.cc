#include "binding/exports.h"

#include <array>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/files.h"
#include "format/ocdbt_listing.h"
#include "restore/zip_descriptor.h"
#include "storage/files.h"
#include "storage/memory_source.h"
#include "storage/object_store.h"

namespace tensorkeep::binding {
namespace {

// Starts `work` on the files of the open checkpoint that the call names first.
template <typename Work, typename Convert>
Napi::Value StartOnFiles(const Napi::CallbackInfo& info, Work work, Convert convert) {
  const std::shared_ptr<FileSet> files = ObjectAt<OpenCheckpoint>(info[0])->files;
  return Client::StartCall(
      info.Env(), files->directory(), [files, work] { return work(*files); }, convert);
}

// Calls `work` with 0 to count - 1: several at a time where each call waits for a network.
void ForEachRequest(const FileSet& files, size_t count, const std::function<void(size_t)>& work) {
  if (!IsLocal(files.directory())) return SeveralAtOnce(count, work);
  for (size_t i = 0; i < count; ++i) work(i);
}

// The rows of a table that comes as a Float64Array.
template <size_t Columns>
std::vector<std::array<uint64_t, Columns>> ToRows(Napi::Value value) {
  const auto numbers = value.As<Napi::Float64Array>();
  std::vector<std::array<uint64_t, Columns>> rows(numbers.ElementLength() / Columns);
  for (size_t i = 0; i < rows.size() * Columns; ++i) {
    if (!(numbers[i] >= 0 && numbers[i] <= 0x1p53)) throw Corrupt("a size is out of range");
    rows[i / Columns][i % Columns] = static_cast<uint64_t>(numbers[i]);
  }
  return rows;
}

Napi::Value FindFiles(const Napi::CallbackInfo& info) {
  const auto find = [names = ToVector(info[1], ToText)](FileSet& files) {
    std::vector<OcdbtListing::DataFile> all(names.size());
    ForEachRequest(files, all.size(), [&](size_t i) { all[i] = {names[i], files.Add(names[i])}; });
    return all;
  };
  return StartOnFiles(info, find, [](Napi::Env env, const auto& all) {
    return FromVector(env, all,
                      [&](const auto& file) { return FromFound(env, file.name, file.found); });
  });
}

Napi::Value ListFiles(const Napi::CallbackInfo& info) {
  return StartOnFiles(
      info, [name = ToText(info[1])](FileSet& files) { return files.List(name); }, FromTexts);
}

Napi::Value ReadFiles(const Napi::CallbackInfo& info) {
  const auto read = [rows = ToRows<3>(info[1])](FileSet& files) {
    std::vector<std::string> all(rows.size());
    ForEachRequest(files, all.size(), [&](size_t i) {
      const auto [file, offset, length] = rows[i];
      all[i] = ReadSpan(files, static_cast<uint32_t>(file), offset, length);
    });
    return all;
  };
  return StartOnFiles(info, read, [](Napi::Env env, const auto& all) {
    return FromVector(env, all, [&](const std::string& bytes) { return FromBytes(env, bytes); });
  });
}

Napi::Value FindReaders(const Napi::CallbackInfo& info) {
  const auto checkpoints = ToVector(info[0], [](Napi::Value handle) {
    return std::shared_ptr<OpenCheckpoint>(ObjectAt<OpenCheckpoint>(handle));
  });
  const auto find = [checkpoints, run = ToText(info[1]),
                     only = info[2].IsUndefined() ? std::vector<std::string>()
                                                  : ToVector(info[2], ToText)] {
    Readers readers = run.empty() ? Readers() : Readers::Of(SourceFor(run), run);
    for (const std::shared_ptr<OpenCheckpoint>& checkpoint : checkpoints) {
      const std::string& directory = checkpoint->files->directory();
      // The directory of a single file is no part of it.
      if (checkpoint->kind != OpenCheckpoint::Kind::kFile)
        readers = readers & Readers::Of(SourceFor(directory), directory);
      if (only.empty()) readers = readers & checkpoint->files->ReadersOfFiles();
      for (const std::string& name : only)
        readers = readers & Readers::Of(SourceFor(directory), JoinPath(directory, name));
    }
    return readers;
  };
  return Client::StartCall(info.Env(), checkpoints.at(0)->files->directory(), find, FromReaders);
}

Napi::Value AddContents(const Napi::CallbackInfo& info) {
  FileSet& files = *ObjectAt<OpenCheckpoint>(info[0])->files;
  const std::string name = ToText(info[1]);
  const Bytes bytes = ToView(info[2]).bytes;
  return FromFound(info.Env(), name,
                   {{.kind = FileInfo::Kind::kOther, .size = bytes.size()},
                    files.AddContents(name, std::string(AsText(bytes)))});
}

Napi::Value ExpandZstd(const Napi::CallbackInfo& info) {
  Bytes input = ToView(info[0]).bytes;
  const MutableBytes output = ToView(info[1]).bytes;
  ChunkStream stream({.compression = ChunkCodec::Compression::kZstd}, kEndlessStream, 0);
  return FromSize(info.Env(), stream.Expand(input, output));
}

Napi::Value LendBytes(const Napi::CallbackInfo& info) {
  struct Loan {
    Loan(const View& view, bool in_place)
        : pin(in_place ? PinBuffer(view.buffer) : nullptr),
          copy(pin ? "" : AsText(view.bytes)),
          file(pin ? view.bytes : AsBytes(copy)) {}

    BufferPin pin;
    std::string copy;
    MemoryFileLoan file;  // Last, so that it ends before the memory does.
  };
  const auto loan = std::make_shared<Loan>(ToView(info[0]), ToBool(info[1]));
  Napi::Object object = Napi::Object::New(info.Env());
  object["path"] = loan->file.path();
  object["handle"] = NewHandle(info.Env(), std::shared_ptr<void>(loan));
  return object;
}

Napi::Value FromListing(Napi::Env env, const OcdbtListing& listing) {
  auto values = Napi::Float64Array::New(env, 3 * listing.values.size());
  for (size_t next = 0; const auto& [file, offset, length] : listing.values) {
    for (const uint64_t number : {uint64_t{file}, offset, length})
      values[next++] = static_cast<double>(number);
  }
  Napi::Object object = Napi::Object::New(env);
  object["keys"] = listing.keys;
  object["values"] = values;
  object["files"] = FromVector(
      env, listing.files, [&](const auto& file) { return FromFound(env, file.name, file.found); });
  return object;
}

Napi::Value ListOcdbtIndex(const Napi::CallbackInfo& info) {
  return StartOnFiles(info, ListOcdbt, FromListing);
}

std::vector<ArrayType> ToTypesWithTiles(Napi::Value value) {
  std::vector<ArrayType> types = ToArrayTypes(value);
  const auto field = [](Napi::Value array, uint32_t i, const char* name) {
    return array.As<Napi::Array>().Get(i).As<Napi::Object>().Get(name);
  };
  for (uint32_t i = 0; i < types.size(); ++i) {
    const Napi::Value tiles = field(value, i, "tiles");
    if (tiles.IsUndefined()) continue;
    types[i].tiles = ToArrayTypes(tiles);
    for (uint32_t next = 0; ArrayType & tile : types[i].tiles)
      tile.grid = tile.grid.AsTileOf(types[i].grid, ToSizes(field(tiles, next++, "start")));
  }
  return types;
}

Napi::Value SetArrays(const Napi::CallbackInfo& info) {
  ArrayIndex& index = ObjectAt<OpenCheckpoint>(info[0])->index;
  if (!info[2].IsUndefined()) {
    for (const uint32_t type : ToUint32s(info[2])) index.arrays.push_back({type});
    for (const auto& [array, number, first, file, offset, length, crc32] : ToRows<7>(info[3])) {
      index.chunks.push_back({number, first, static_cast<uint32_t>(file), 0, offset, length,
                              crc32 == 0 ? std::nullopt : std::optional<uint32_t>(crc32), 0,
                              static_cast<uint32_t>(array)});
    }
    index.GroupChunks();
  }
  index.SetTypes(ToTypesWithTiles(info[1]));
  return {};
}

}  // namespace

Napi::Object FromFound(Napi::Env env, std::string_view name, const FileSet::Found& found) {
  constexpr std::array kKinds = {"absent", "directory", "file"};
  Napi::Object object = Napi::Object::New(env);
  object["name"] = Napi::String::New(env, name.data(), name.size());
  object["kind"] = kKinds.at(static_cast<size_t>(found.info.kind));
  object["number"] = found.number;
  object["size"] = FromSize(env, found.info.kind == FileInfo::Kind::kOther ? found.info.size : 0);
  return object;
}

std::string ReadSpan(FileSet& files, uint32_t number, uint64_t offset, size_t length) {
  try {
    std::string bytes = files.Read(number, offset, length);
    if (bytes.size() != length) throw Corrupt("the file is cut short");
    return bytes;
  } catch (const Error& error) {
    throw error.InIfCorrupt(files.NameOf(number));
  }
}

void ExportFiles(Napi::Object exports) {
  Export(exports, "checkpoint", "findFiles", FindFiles);
  Export(exports, "checkpoint", "listFiles", ListFiles);
  Export(exports, "checkpoint", "readFiles", ReadFiles);
  Export(exports, "checkpoint", "findReaders", FindReaders);
  Export(exports, "checkpoint", "addContents", AddContents);
  Export(exports, "checkpoint", "expandZstd", ExpandZstd);
  Export(exports, "checkpoint", "lendBytes", LendBytes);
  Export(exports, "checkpoint", "listOcdbt", ListOcdbtIndex);
  Export(exports, "checkpoint", "setArrays", SetArrays);
}

}  // namespace tensorkeep::binding
