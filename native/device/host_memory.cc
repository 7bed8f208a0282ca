#include "device/host_memory.h"

#include <algorithm>
#include <utility>

#include "system/pages.h"

namespace tensorkeep {
namespace {

// Pages of its own go back to the system at once and can be pinned, but are not worth it for
// little.
bool HasOwnPages(size_t size, MemoryKind kind) {
  return size >= PageSize() || (size > 0 && kind == MemoryKind::kPinnedHost);
}

class HostMemory : public Memory {
 public:
  HostMemory(Device* device, MutableBytes bytes, std::shared_ptr<void> owner,
             std::optional<MemoryKind> kind)
      : Memory(device, bytes.size()), address_(bytes.data()), owner_(std::move(owner)) {
    if (kind) CountAs(*kind);
  }

  ~HostMemory() override {
    if (kind() && owner_.use_count() > 1 && HasOwnPages(size(), *kind()))
      DiscardPages({address_, size()});
  }

  uint8_t* address() const override { return address_; }
  std::shared_ptr<void> reservation() const override { return owner_; }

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

}  // namespace

std::shared_ptr<Memory> WrapHostMemory(Device* device, MutableBytes bytes,
                                       std::shared_ptr<void> owner) {
  return std::make_shared<HostMemory>(device, bytes, std::move(owner), std::nullopt);
}

std::shared_ptr<Memory> AllocateHostMemory(Device& device, size_t size, MemoryKind kind,
                                           const std::function<bool(MutableBytes)>& pin) {
  if (!HasOwnPages(size, kind)) {
    const auto bytes = std::make_shared<std::vector<uint8_t>>(std::max<size_t>(size, 1));
    return std::make_shared<HostMemory>(&device, MutableBytes(bytes->data(), size), bytes, kind);
  }
  const auto pages = std::make_shared<Pages>(size);
  if (pages->bytes().empty()) {
    throw Error(Code::kLimit, Concat("the system has no ", size, " bytes for ", device.name()));
  }
  if (kind == MemoryKind::kPinnedHost && !pin(pages->bytes())) kind = MemoryKind::kUnpinnedHost;
  return std::make_shared<HostMemory>(&device, pages->bytes(), pages, kind);
}

}  // namespace tensorkeep
