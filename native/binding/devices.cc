#include "binding/devices.h"

#include "binding/convert.h"
#include "device/host_memory.h"

namespace tensorkeep::binding {

CpuDevice& CpuDeviceAt(size_t index) {
  static auto* const mutex = new std::mutex;
  static auto* const devices = new std::map<size_t, CpuDevice>;
  const std::lock_guard lock(*mutex);
  return devices->try_emplace(index, Concat("cpu:", index)).first->second;
}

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

Box ToBox(Napi::Value object, size_t rank) {
  const auto fields = object.As<Napi::Object>();
  Box box{ToSizes(fields["start"]), ToSizes(fields["shape"])};
  if (box.start.size() != rank || box.shape.size() != rank) {
    throw Error(Code::kInvalidArgument, "a shard has another rank than its array");
  }
  return box;
}

std::vector<Shard> ToShards(Napi::Value array, size_t rank, size_t item_size,
                            Operation& operation) {
  return ToVector(array, [&](Napi::Value value) {
    Shard shard{ToBox(value, rank)};
    const Napi::Value memory = value.As<Napi::Object>()["memory"];
    if (memory.IsNumber()) {
      shard.memory = Client::Of(array.Env()).memories.At(memory).memory();
    } else {
      const View view = ToView(memory);
      operation.pins.push_back(PinBuffer(view.buffer));
      shard.memory = WrapHostMemory(nullptr, view.bytes, nullptr);
    }
    if (shard.memory->size() != shard.box.Elements() * item_size) {
      throw Error(Code::kInvalidArgument, "a buffer was detached or resized");
    }
    return shard;
  });
}

}  // namespace tensorkeep::binding
