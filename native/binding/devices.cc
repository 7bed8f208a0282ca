#include "binding/devices.h"

#include "base/mutex.h"
#include "binding/convert.h"
#include "device/host_memory.h"
#include "device/spill_file.h"

namespace tensorkeep::binding {
namespace {

struct DeviceTable {
  Mutex mutex;
  std::map<size_t, CpuDevice> cpu GUARDED_BY(mutex);
  std::map<size_t, cuda::CudaDevice> cuda GUARDED_BY(mutex);
  std::string cuda_spill_directory GUARDED_BY(mutex);
};

DeviceTable& Table() {
  static auto* const table = new DeviceTable;
  return *table;
}

std::shared_ptr<Memory> SpillFromCuda(Device& device, size_t size) {
  MutexLock lock(Table().mutex);
  const std::string directory = Table().cuda_spill_directory;
  lock.Unlock();
  return AllocateSpillFile(device, size, LocalFileSystem(), directory);
}

}  // namespace

Device& ToDevice(Napi::Value id) {
  const std::string name = ToText(id);
  std::string_view rest = name;
  const std::string_view platform = TakeUntil(rest, ':');
  const size_t ordinal = ParseNumber(rest).value_or(SIZE_MAX);
  if (platform != "cpu" && (platform != "cuda" || ordinal >= cuda::Driver::Get().device_count))
    throw Error(Code::kInvalidArgument, Concat("there is no ", name));
  const MutexLock lock(Table().mutex);
  if (platform == "cpu") return Table().cpu.try_emplace(ordinal, name).first->second;
  return Table()
      .cuda.try_emplace(ordinal, static_cast<int>(ordinal), SpillFromCuda, PinReservedMemory)
      .first->second;
}

void PinReservedMemory() {
  cuda::CudaDevice* open = nullptr;
  MutexLock lock(Table().mutex);
  for (auto& [ordinal, device] : Table().cuda) {
    if (device.is_open()) open = &device;
  }
  lock.Unlock();
  if (open != nullptr)
    SharedEngine().ForEachReserved([&](MutableBytes pages) { open->LockPages(pages); });
}

void SetCudaSpillDirectory(std::string directory, bool only_if_unset) {
  const MutexLock lock(Table().mutex);
  if (!only_if_unset || Table().cuda_spill_directory.empty())
    Table().cuda_spill_directory = std::move(directory);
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
      const DeviceMemory& held = MemoryAt(memory);
      shard.memory = held.memory();
      shard.memory->FollowProducer(operation.followed);
      if (BufferPin owner = held.PinOwner()) operation.owners.push_back(std::move(owner));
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
