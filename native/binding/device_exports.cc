#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "device/host_memory.h"
#include "scheduler/device_job.h"

namespace tensorkeep::binding {
namespace {

Napi::Value ConfigureDevice(const Napi::CallbackInfo& info) {
  const auto options = info[1].As<Napi::Object>();
  CpuDevice::Options given{.default_threads = ToSize(options["defaultThreads"]),
                           .default_spill_directory = ToText(options["defaultSpillDirectory"])};
  if (const Napi::Value cores = options["cores"]; !cores.IsUndefined())
    given.cores = ToSizes(cores);
  if (const Napi::Value path = options["spillDirectory"]; !path.IsUndefined())
    given.spill_directory = ToText(path);
  CpuDeviceAt(ToSize(info[0])).Configure(std::move(given));
  return {};
}

Napi::Value DeviceUsage(const Napi::CallbackInfo& info) {
  std::vector<size_t> numbers;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind) {
    const Device::Usage& usage = DeviceAt(ToSize(info[0])).usage(static_cast<MemoryKind>(kind));
    numbers.insert(numbers.end(), {usage.used, usage.peak});
  }
  return FromSizes(info.Env(), numbers);
}

Napi::Value Allocate(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const auto kind = static_cast<MemoryKind>(ToSize(info[2]) % kMemoryKinds);
  const std::shared_ptr<Memory> memory = DeviceAt(ToSize(info[0])).Allocate(ToSize(info[1]), kind);
  DeviceMemory held(memory);
  if (kind != MemoryKind::kDisk) held.WeighOnCollector(env);
  Napi::Object object = Napi::Object::New(env);
  object["asAsked"] = memory->kind() == kind;
  object["handle"] = Client::Of(env).memories.Add(std::move(held));
  return object;
}

Napi::Value Wrap(const Napi::CallbackInfo& info) {
  const View view = ToView(info[1]);
  auto memory = WrapHostMemory(&DeviceAt(ToSize(info[0])), view.bytes, PinBuffer(view.buffer));
  return FromSize(info.Env(), Client::Of(info.Env()).memories.Add(DeviceMemory(std::move(memory))));
}

Napi::Value OpenCuda(const Napi::CallbackInfo& info) {
  SetCudaSpillDirectory(ToText(info[0]), ToBool(info[1]));
  const cuda::Driver& driver = cuda::Driver::Get();
  Napi::Object object = Napi::Object::New(info.Env());
  object["count"] = FromSize(info.Env(), driver.device_count);
  object["problem"] = driver.problem;
  return object;
}

Napi::Value WrapCuda(const Napi::CallbackInfo& info) {
  const auto buffer = info[1].As<Napi::Object>();
  const auto address = [&](const char* name) {
    bool lossless = false;
    return buffer.Get(name).As<Napi::BigInt>().Uint64Value(&lossless);
  };
  auto memory = CudaDeviceAt(ToSize(info[0]))
                    .Wrap({address("pointer"), ToSize(buffer["size"]),
                           std::bit_cast<cuda::StreamHandle>(address("stream"))});
  DeviceMemory held = info[2].IsObject()
                          ? DeviceMemory(std::move(memory), info[2].As<Napi::Object>())
                          : DeviceMemory(std::move(memory));
  return FromSize(info.Env(), Client::Of(info.Env()).memories.Add(std::move(held)));
}

Napi::Value BufferOf(const Napi::CallbackInfo& info) {
  Client& client = Client::Of(info.Env());
  return client.memories.At(info[0]).NewBuffer(info.Env(), client.orphans);
}

Napi::Value Free(const Napi::CallbackInfo& info) {
  Handles<DeviceMemory>& memories = Client::Of(info.Env()).memories;
  memories.At(info[0]).Close(info.Env(), ToBool(info[1]));
  memories.Remove(info[0]);
  return {};
}

Napi::Value Transfer(const Napi::CallbackInfo& info) {
  Operation operation;
  operation.views = Napi::Persistent(info[0].As<Napi::Object>());
  const std::vector<Move> moves = ToVector(info[0], [&](Napi::Value value) {
    const auto move = value.As<Napi::Object>();
    const size_t rank = ToSize(move["rank"]);
    const size_t item_size = ToSize(move["itemSize"]);
    return Move{item_size, ToShards(move["from"], rank, item_size, operation),
                ToShards(move["to"], rank, item_size, operation)};
  });
  operation.job = NewTransferJob(moves);
  return FromSize(info.Env(), Client::Of(info.Env()).Start(info.Env(), std::move(operation)));
}

}  // namespace

void ExportDevices(Napi::Object exports) {
  Export(exports, "configureDevice", ConfigureDevice);
  Export(exports, "deviceUsage", DeviceUsage);
  Export(exports, "allocate", Allocate);
  Export(exports, "wrap", Wrap);
  Export(exports, "openCuda", OpenCuda);
  Export(exports, "wrapCuda", WrapCuda);
  Export(exports, "bufferOf", BufferOf);
  Export(exports, "free", Free);
  Export(exports, "transfer", Transfer);
}

}  // namespace tensorkeep::binding
