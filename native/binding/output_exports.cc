#include <numeric>
#include <utility>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "commit/safetensors_output.h"
#include "device/cpu_device.h"
#include "device/spill_file.h"
#include "restore/mapped_arrays.h"
#include "slicing/transpose.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep::binding {
namespace {

using Memories = std::vector<std::shared_ptr<Memory>>;

// A device for the parts of one output. Work on a device keeps its order, so an output that shared
// one would wait for the other's work. Each device keeps a thread once it is used, hence the limit.
std::shared_ptr<Device> LeaseFileDevice() {
  static auto* const mutex = new Mutex;
  static auto* const devices = new std::array<std::shared_ptr<Device>, 64>;
  const MutexLock lock(*mutex);
  auto& least_used = *std::ranges::min_element(
      *devices, {}, [](const auto& device) { return std::max(device.use_count(), 1L); });
  if (!least_used) least_used = std::make_shared<CpuDevice>("files");
  return least_used;
}

void AddParts(const std::shared_ptr<Device>& device, const std::shared_ptr<File>& file,
              uint64_t start, std::span<const size_t> sizes, Memories& parts) {
  // The lease lasts as long as any of the parts.
  const std::shared_ptr<File> leasing(file.get(), [file, device](File*) {});
  for (const size_t size : sizes) {
    parts.push_back(PartOfFile(*device, leasing, start, size));
    start += size;
  }
}

Napi::Value FromParts(Napi::Env env, const Memories& parts) {
  return FromVector(env, parts, [&](const std::shared_ptr<Memory>& part) {
    return NewHandle(env, DeviceMemory(part));
  });
}

// An assembly's writes take no place and no permit of their storage, since a conversion that has
// those may be waiting for them. Its memory bounds their number.
std::shared_ptr<Assembly> NewAssembly() {
  auto assembly = std::make_shared<Assembly>();
  assembly->start_write = [](std::function<void()> write) {
    SharedEngine().Submit(std::make_shared<CallJob>(Task{.run = std::move(write)}));
  };
  assembly->most_bytes = std::min(48 * kMiB, SharedEngine().settings().memory_budget / 4);
  return assembly;
}

Napi::Value NewOutput(const Napi::CallbackInfo& info) {
  const auto spec = info[0].As<Napi::Object>();
  const std::string path = ToText(spec["path"]);
  return NewHandle(info.Env(),
                   std::make_shared<SafetensorsOutput>(
                       RepositoryFor(path), path,
                       SafetensorsOutput::Options{
                           ToBool(spec["overwrite"]), ToBool(spec["isDirectory"]),
                           ToText(spec["spoolDirectory"]), ToVector(spec["names"], ToText),
                           ToReaders(spec["readers"]), NewAssembly(),
                           spec.Get("original").IsUndefined() ? "" : ToText(spec["original"])}));
}

Napi::Value AddOutputFiles(const Napi::CallbackInfo& info) {
  struct Planned {
    std::string name;
    std::string header;
    std::vector<size_t> sizes;
  };
  const auto to_planned = [](Napi::Value value) {
    const auto file = value.As<Napi::Object>();
    return Planned{ToText(file["name"]), std::string(AsText(ToView(file["header"]).bytes)),
                   ToSizes(file["sizes"])};
  };
  const std::shared_ptr<SafetensorsOutput> output = ObjectAt<SafetensorsOutput>(info[0]);
  const auto add = [output, files = ToVector(info[1], to_planned)] {
    output->CloseFiles();
    const std::shared_ptr<Device> device = LeaseFileDevice();
    Memories parts;
    for (const auto& [name, header, sizes] : files) {
      const size_t size = std::reduce(sizes.begin(), sizes.end(), header.size());
      AddParts(device, output->AddFile(name, AsBytes(header), size), header.size(), sizes, parts);
    }
    return parts;
  };
  return Client::StartCall(info.Env(), output->path(), add, FromParts);
}

Napi::Value EndOutput(const Napi::CallbackInfo& info) {
  const std::shared_ptr<SafetensorsOutput> output = ObjectAt<SafetensorsOutput>(info[0]);
  Client::Of(info.Env()).objects.Remove(info[0]);
  const auto end = [output, commit = ToBool(info[1])] {
    const std::shared_ptr<void> ending(nullptr, [&](void*) { output->End(); });
    if (commit) output->Commit();
    return true;
  };
  return Client::StartCall(info.Env(), output->path(), end, FromNothing);
}

Napi::Value Spill(const Napi::CallbackInfo& info) {
  const std::string directory = ToText(info[0]);
  const auto spill = [directory, sizes = ToSizes(info[1])] {
    MakeDirectories(LocalFileSystem(), directory);
    Memories parts;
    AddParts(LeaseFileDevice(), CreateSpillFile(LocalFileSystem(), directory), 0, sizes, parts);
    return parts;
  };
  return Client::StartCall(info.Env(), directory, spill, FromParts);
}

Napi::Value FindInSource(const Napi::CallbackInfo& info) {
  const std::shared_ptr<const OpenCheckpoint> checkpoint = ObjectAt<OpenCheckpoint>(info[0]);
  const auto find = [checkpoint, arrays = CopyUint32s(info[1])] {
    return ArraysInFiles(checkpoint, arrays, LeaseFileDevice());
  };
  return Client::StartCall(info.Env(), checkpoint->files->directory(), find, FromParts);
}

Napi::Value Reserve(const Napi::CallbackInfo& info) {
  const std::vector<size_t> sizes = ToSizes(info[0]);
  const std::shared_ptr<Device> device = LeaseFileDevice();
  const std::shared_ptr<Memory> all = AllocateHostMemory(
      *device, std::reduce(sizes.begin(), sizes.end()), MemoryKind::kUnpinnedHost);
  // The lease lasts as long as any of the parts.
  const std::shared_ptr<Memory> leasing(all.get(), [all, device](Memory*) {});
  Memories parts;
  for (uint8_t* next = all->address(); const size_t size : sizes)
    parts.push_back(
        WrapHostMemory(device.get(), {std::exchange(next, next + size), size}, leasing));
  return FromParts(info.Env(), parts);
}

// The memory of a view that must hold the elements of `box`.
uint8_t* MemoryOfBox(Napi::Value view, const Box& box, size_t item_size) {
  const MutableBytes bytes = ToView(view).bytes;
  if (bytes.size() != box.Elements() * item_size)
    throw Error(Code::kInvalidArgument, "a buffer was detached or resized");
  return bytes.data();
}

// The memory of a new tensor, all of which will be written.
uint8_t* NewMemoryOfBox(Napi::Value view, const Box& box, size_t item_size) {
  AdviseHugePages(HugePagesIn(ToView(view).bytes));
  return MemoryOfBox(view, box, item_size);
}

Napi::Value TransposeView(const Napi::CallbackInfo& info) {
  const Box box{.shape = ToSizes(info[0])};
  const std::vector<size_t> axes = ToSizes(info[1]);
  const size_t item_size = ToSize(info[2]);
  CopyTransposed(box.shape, axes, item_size, MemoryOfBox(info[3], box, item_size),
                 NewMemoryOfBox(info[4], box, item_size));
  return {};
}

Napi::Value CopyOverlap(const Napi::CallbackInfo& info) {
  const auto from = info[0].As<Napi::Object>();
  const auto to = info[1].As<Napi::Object>();
  const size_t item_size = ToSize(info[2]);
  const size_t rank = from.Get("shape").As<Napi::Array>().Length();
  const Box from_box = ToBox(from, rank);
  const Box to_box = ToBox(to, rank);
  const uint8_t* const source = MemoryOfBox(from["memory"], from_box, item_size);
  uint8_t* const target = NewMemoryOfBox(to["memory"], to_box, item_size);
  if (const std::optional<Region> region = Overlap(from_box, to_box, item_size))
    CopyRegion(*region, source, target);
  return {};
}

}  // namespace

void ExportOutputs(Napi::Object exports) {
  Export(exports, "output", "create", NewOutput);
  Export(exports, "output", "addFiles", AddOutputFiles);
  Export(exports, "output", "end", EndOutput);
  Export(exports, "output", "spill", Spill);
  Export(exports, "output", "findInSource", FindInSource);
  Export(exports, "output", "reserve", Reserve);
  Export(exports, "view", "transpose", TransposeView);
  Export(exports, "view", "copyOverlap", CopyOverlap);
}

}  // namespace tensorkeep::binding
