#include "device/host_memory.h"

#include <algorithm>
#include <utility>

#include "system/pages.h"

namespace tensorkeep {
namespace {

// Pages of its own can be given back to the system and pinned, but are not worth it for little.
bool HasOwnPages(size_t size, MemoryKind kind) {
  return size >= PageSize() || (size > 0 && kind == MemoryKind::kPinnedHost);
}

class HostMemory : public AddressableMemory {
 public:
  HostMemory(Device* device, MutableBytes bytes, std::shared_ptr<void> owner,
             std::optional<MemoryKind> kind)
      : AddressableMemory(device, bytes.data(), bytes.size()), owner_(std::move(owner)) {
    if (kind) CountAs(*kind);
  }

  ~HostMemory() override {
    if (kind() && owner_.use_count() > 1 && HasOwnPages(size(), *kind()))
      DiscardPages({address(), size()});
  }

  std::shared_ptr<void> reservation() const override { return owner_; }

 private:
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
  // The system lays shards side by side, so those below a huge page's size can share one. It takes
  // the freed part of such a page back when it needs memory, or when the rest is freed.
  AdviseHugePages(pages->bytes());
  if (kind == MemoryKind::kPinnedHost && !pin(pages->bytes())) kind = MemoryKind::kUnpinnedHost;
  return std::make_shared<HostMemory>(&device, pages->bytes(), pages, kind);
}

}  // namespace tensorkeep
