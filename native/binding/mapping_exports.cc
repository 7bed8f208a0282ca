#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "binding/external_buffer.h"
#include "restore/mapped_arrays.h"

namespace tensorkeep::binding {
namespace {

// Tells the buffers of mapped arrays from all others, those of devices included.
constexpr napi_type_tag kMappedTag = {0x8f1c5a27d3b94e60, 0xa4d27c9e61f0b835};

Napi::Array FromMapped(Napi::Env env, const std::vector<std::shared_ptr<Memory>>& memories) {
  const Napi::Array buffers = ExternalBuffer::NewAll(env, memories, Client::Of(env).finalized);
  for (uint32_t i = 0; i < memories.size(); ++i) {
    if (memories[i]) buffers.Get(i).As<Napi::Object>().TypeTag(&kMappedTag);
  }
  return buffers;
}

Napi::Value StartMapping(const Napi::CallbackInfo& info) {
  ExternalBuffer::CheckIsAllowed(info.Env(), "leave out mmap");
  const std::shared_ptr<const OpenCheckpoint> checkpoint = ObjectAt<OpenCheckpoint>(info[0]);
  const auto map = [checkpoint, arrays = CopyUint32s(info[1])] {
    return MapArrays(*checkpoint, arrays);
  };
  return Client::StartCall(info.Env(), checkpoint->files->directory(), map, FromMapped);
}

Napi::Value UnmapBuffers(const Napi::CallbackInfo& info) {
  const auto buffers = info[0].As<Napi::Array>();
  for (uint32_t i = 0, count = buffers.Length(); i < count; ++i) {
    const Napi::Value buffer = buffers.Get(i);
    if (buffer.IsArrayBuffer() && buffer.As<Napi::Object>().CheckTypeTag(&kMappedTag))
      ExternalBuffer::Revoke(buffer.As<Napi::Object>());
  }
  return {};
}

}  // namespace

void ExportMappings(Napi::Object exports) {
  Export(exports, "mapping", "map", StartMapping);
  Export(exports, "mapping", "unmap", UnmapBuffers);
}

}  // namespace tensorkeep::binding
