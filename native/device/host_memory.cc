#include "device/host_memory.h"

#include <algorithm>

#include "base/random_id.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep {
namespace {

class HostMemory : public Memory {
 public:
  HostMemory(Device* device, MutableBytes bytes, std::shared_ptr<void> owner,
             std::optional<MemoryKind> kind)
      : Memory(device, bytes.size()), address_(bytes.data()), owner_(std::move(owner)) {
    if (kind) CountAs(*kind);
  }

  uint8_t* address() const override { return address_; }

  void CopyToHost(const Region& region, uint8_t* host) const override {
    CopyRegion(region, address_, host);
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    CopyRegion(region, host, address_);
  }

 private:
  uint8_t* const address_;
  const std::shared_ptr<void> owner_;
};

class SpillFile : public Memory {
 public:
  SpillFile(Device& device, size_t size, std::unique_ptr<File> file)
      : Memory(&device, size), file_(std::move(file)) {
    CountAs(MemoryKind::kDisk);
  }

  uint8_t* address() const override { return nullptr; }

  void CopyToHost(const Region& region, uint8_t* host) const override {
    region.ForEachRun([&](size_t from, size_t to) {
      for (MutableBytes rest(host + to, region.run_bytes); !rest.empty();) {
        const size_t size = file_->ReadSome(from + region.run_bytes - rest.size(), rest);
        if (size == 0) throw Error(Code::kIo, "a spill file is shorter than its tensor");
        rest = rest.subspan(size);
      }
    });
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    region.ForEachRun([&](size_t from, size_t to) {
      WriteAll(*file_, to, {host + from, region.run_bytes});
    });
  }

 private:
  const std::unique_ptr<File> file_;
};

}  // namespace

std::shared_ptr<Memory> WrapHostMemory(Device* device, MutableBytes bytes,
                                       std::shared_ptr<void> owner) {
  return std::make_shared<HostMemory>(device, bytes, std::move(owner), std::nullopt);
}

std::shared_ptr<Memory> AllocateHostMemory(Device& device, size_t size, MemoryKind kind) {
  // Pages of its own go back to the system at once, and can be pinned, but are not worth it for
  // little.
  if (size < 64 * kKiB && (size == 0 || kind != MemoryKind::kPinnedHost)) {
    const auto bytes = std::make_shared<std::vector<uint8_t>>(std::max<size_t>(size, 1));
    return std::make_shared<HostMemory>(&device, MutableBytes(bytes->data(), size), bytes, kind);
  }
  const auto pages = std::make_shared<Pages>(size);
  if (pages->bytes().empty()) {
    throw Error(Code::kLimit, Concat("the system has no ", size, " bytes for ", device.name()));
  }
  if (kind == MemoryKind::kPinnedHost && !PinPages(pages->bytes()))
    kind = MemoryKind::kUnpinnedHost;
  return std::make_shared<HostMemory>(&device, pages->bytes(), pages, kind);
}

std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, Storage& storage,
                                          const std::string& directory) {
  const std::string path = JoinPath(directory, Concat("tensorkeep-spill-", RandomId()));
  std::unique_ptr<File> file = storage.Create(path, Caching::kCached);
  storage.Remove(path, FileInfo::Kind::kOther);
  return std::make_shared<SpillFile>(device, size, std::move(file));
}

}  // namespace tensorkeep
