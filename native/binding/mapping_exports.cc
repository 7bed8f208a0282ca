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
  // V8 collects garbage for every 64 MiB of new buffers, which takes far longer than mapping them.
  // So their sizes are taken off its count one by one, and put back all at once.
  int64_t uncounted = 0;
  const Napi::Array buffers =
      FromVector(env, memories, [&](const std::shared_ptr<Memory>& memory) -> Napi::Value {
        if (!memory) return env.Undefined();
        const Napi::Object buffer = ExternalBuffer::New(env, memory, Client::Of(env).finalized);
        buffer.TypeTag(&kMappedTag);
        const auto size = static_cast<int64_t>(memory->size());
        Napi::MemoryManagement::AdjustExternalMemory(env, -size);
        uncounted += size;
        return buffer;
      });
  Napi::MemoryManagement::AdjustExternalMemory(env, uncounted);
  return buffers;
}

Napi::Value StartMapping(const Napi::CallbackInfo& info) {
  if (!ExternalBuffer::IsAllowed(info.Env())) {
    throw Error(Code::kUnsupported,
                "this runtime forbids buffers over native memory; leave out mmap");
  }
  const std::shared_ptr<const OpenCheckpoint> checkpoint = ObjectAt<OpenCheckpoint>(info[0]);
  const std::span<const uint32_t> numbers = ToUint32s(info[1]);
  const auto map = [checkpoint, arrays = std::vector(numbers.begin(), numbers.end())] {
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
