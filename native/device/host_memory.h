#pragma once

#include "device/device.h"
#include "system/pages.h"

// Memory that the host can use in place.
namespace tensorkeep {

// An AddressableMemory lies at an address of the host's, so its copies are plain ones.
class AddressableMemory : public Memory {
 public:
  AddressableMemory(Device* device, uint8_t* address, size_t size)
      : Memory(device, size), address_(address) {}

  uint8_t* address() const override { return address_; }

  void CopyToHost(const Region& region, uint8_t* host) const override {
    CopyRegion(region, address_, host);
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    CopyRegion(region, host, address_);
  }

 protected:
  void set_address(uint8_t* address) { address_ = address; }

 private:
  uint8_t* address_;
};

// Memory that someone else allocated. It stays valid for as long as `owner`, or by agreement.
std::shared_ptr<Memory> WrapHostMemory(Device* device, MutableBytes bytes,
                                       std::shared_ptr<void> owner);

// Any kind but kDisk. `pin` locks the pages of kPinnedHost, or returns false.
std::shared_ptr<Memory> AllocateHostMemory(Device& device, size_t size, MemoryKind kind,
                                           const std::function<bool(MutableBytes)>& pin = PinPages);

}  // namespace tensorkeep
