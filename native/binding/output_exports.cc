#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "commit/safetensors_output.h"
#include "device/cpu_device.h"
#include "device/spill_file.h"
#include "storage/files.h"

namespace tensorkeep::binding {
namespace {

using Memories = std::vector<std::shared_ptr<Memory>>;

// Owns the parts of files, so that work on them holds up none of the user's devices.
Device& FileDevice() {
  static auto* const device = new CpuDevice("files");
  return *device;
}

void AddParts(const std::shared_ptr<File>& file, uint64_t start, std::span<const size_t> sizes,
              Memories& parts) {
  for (const size_t size : sizes) {
    parts.push_back(PartOfFile(FileDevice(), file, start, size));
    start += size;
  }
}

Napi::Value FromParts(Napi::Env env, const Memories& parts) {
  return FromVector(env, parts, [&](const std::shared_ptr<Memory>& part) {
    return FromSize(env, Client::Of(env).memories.Add(DeviceMemory(part)));
  });
}

Napi::Value BeginOutput(const Napi::CallbackInfo& info) {
  struct Planned {
    std::string name;
    std::string header;
    std::vector<size_t> sizes;
  };
  const auto spec = info[0].As<Napi::Object>();
  const auto to_planned = [](Napi::Value value) {
    const auto file = value.As<Napi::Object>();
    return Planned{ToText(file["name"]), std::string(AsText(ToView(file["header"]).bytes)),
                   ToSizes(file["sizes"])};
  };
  const SafetensorsOutput::Options options{ToBool(spec["overwrite"]), ToBool(spec["isDirectory"])};
  const auto begin = [path = ToText(spec["path"]), options,
                      files = ToVector(spec["files"], to_planned)] {
    const auto output = std::make_shared<SafetensorsOutput>(LocalStorage(), path, options);
    Memories parts;
    for (const auto& [name, header, sizes] : files)
      AddParts(output->AddFile(name, AsBytes(header)), header.size(), sizes, parts);
    return std::pair(output, parts);
  };
  return Client::Of(info.Env()).StartCall(info.Env(), begin, [](Napi::Env env, const auto& begun) {
    Napi::Object object = Napi::Object::New(env);
    object["handle"] = Client::Of(env).outputs.Add(begun.first);
    object["parts"] = FromParts(env, begun.second);
    return object;
  });
}

Napi::Value EndOutput(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  const auto end = [output = client.outputs.At(info[0]), commit = ToBool(info[1])] {
    try {
      if (commit) output->Commit();
    } catch (...) {
      output->End();
      throw;
    }
    output->End();
    return true;
  };
  client.outputs.Remove(info[0]);
  return client.StartCall(info.Env(), end, [](Napi::Env env, bool) { return env.Undefined(); });
}

Napi::Value Spill(const Napi::CallbackInfo& info) {
  const auto spill = [directory = ToText(info[0]), sizes = ToSizes(info[1])] {
    MakeDirectories(LocalStorage(), directory);
    Memories parts;
    AddParts(CreateSpillFile(LocalStorage(), directory), 0, sizes, parts);
    return parts;
  };
  return Client::Of(info.Env()).StartCall(info.Env(), spill, FromParts);
}

}  // namespace

void ExportOutputs(Napi::Object exports) {
  Export(exports, "beginOutput", BeginOutput);
  Export(exports, "endOutput", EndOutput);
  Export(exports, "spill", Spill);
}

}  // namespace tensorkeep::binding
