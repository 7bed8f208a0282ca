#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "base/error.h"
#include "slicing/region.h"

// What the engine needs of anything that holds tensors. Everything here is thread-safe. The order
// of work on a device is kept by the engine, which lets one job at a time use it.
namespace tensorkeep {

enum class MemoryKind { kDevice, kPinnedHost, kUnpinnedHost, kDisk };
inline constexpr std::array kMemoryKindNames = {"device", "pinned_host", "unpinned_host", "disk"};
inline constexpr size_t kMemoryKinds = kMemoryKindNames.size();

class Device;

// Queues outside the engine that write to memory of a device, such as a framework's CUDA streams.
using Producers = std::set<std::pair<const Device*, uint64_t>>;

// A buffer of a device, or of the host.
class Memory {
 public:
  Memory(Device* device, size_t size) : device_(device), size_(size) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory();

  Device* device() const { return device_; }  // Null for the host's own.
  size_t size() const { return size_; }

  // What it is counted as, if the device allocated it.
  std::optional<MemoryKind> kind() const { return kind_; }

  // Null unless the host can use it in place.
  virtual uint8_t* address() const = 0;

  // Keeps address() valid after this is destroyed, though not its contents or its pages.
  virtual std::shared_ptr<void> reservation() const { return nullptr; }

  // Strided copies, complete when they return. The region must fit both sides.
  virtual void CopyToHost(const Region& region, uint8_t* host) const = 0;
  virtual void CopyFromHost(const Region& region, const uint8_t* host) = 0;

  // Strided copies, only for work that was enqueued on this memory's device. These may still be
  // under way when they return, and are complete by that work's fence.
  virtual void StartCopyToHost(const Region& region, uint8_t* host) const {
    CopyToHost(region, host);
  }
  virtual void StartCopyFromHost(const Region& region, const uint8_t* host) {
    CopyFromHost(region, host);
  }

  // Whether started copies go on without a core of the host.
  virtual bool copies_by_dma() const { return false; }

  // Call on the thread that gives work on this memory, as it does. Makes later copies wait for what
  // the memory's producer has been given so far, unless that is among those already `followed`, to
  // which it is added. Throws if the memory can no longer be used.
  virtual void FollowProducer(Producers& /*followed*/) const {}

 protected:
  // Counts it in its device's usage until it is destroyed.
  void CountAs(MemoryKind kind);

 private:
  Device* const device_;
  const size_t size_;
  std::optional<MemoryKind> kind_;
};

// A part of an array, and the memory that holds it.
struct Shard {
  Box box;
  std::shared_ptr<Memory> memory;
};

// A copy within one device, into memory from its AllocateSpare.
struct SpareCopy {
  const Memory* from;
  size_t from_offset;
  const Memory* to;
  size_t to_offset;
  size_t size;
};

// Told once that queued work has ended, and how.
using Fence = std::function<void(std::optional<Error>)>;

// Calls `start`, and blocks until the fence that it was given is told.
std::optional<Error> WaitForFence(const std::function<void(Fence)>& start);

// Must outlive its memory and its queued work.
class Device {
 public:
  struct Usage {
    std::atomic<size_t> used = 0;
    std::atomic<size_t> peak = 0;
  };

  explicit Device(std::string name) : name_(std::move(name)) {}
  virtual ~Device() = default;

  const std::string& name() const { return name_; }
  const Usage& usage(MemoryKind kind) const { return usage_[static_cast<size_t>(kind)]; }

  // Zeros. Pinned memory comes as unpinned if the system refuses to pin it. Throws kLimit or kIo.
  virtual std::shared_ptr<Memory> Allocate(size_t size, MemoryKind kind) = 0;

  // Returns at once. Runs `copies` on one of the device's own threads, and then `fence`. If it
  // throws, it does neither.
  virtual void Enqueue(std::function<void()> copies, Fence fence) = 0;

  // The rest is for snapshots on the device, which only memory that copies by DMA is asked for.
  struct Capacity {
    size_t free = 0;
    size_t total = 0;
  };
  virtual Capacity capacity() { return {}; }

  // Memory that is neither cleared nor counted in `usage`. Null if there is no room.
  virtual std::shared_ptr<Memory> AllocateSpare(size_t /*size*/) { return nullptr; }

  // Call on the thread that gives work on the sources. Returns without waiting for the device. The
  // copies come after all that the sources' producers have been given, and before what those, or
  // the device, are given later. Enqueue starts no thread after this.
  virtual void StartSpareCopies(std::span<const SpareCopy> /*copies*/) {}

 private:
  friend class Memory;

  const std::string name_;
  std::array<Usage, kMemoryKinds> usage_;
};

struct DeviceWork {
  Device* device;
  std::function<void()> copies;
};

// Starts all of the work before any is waited for. `fence` is told when all has ended, of the
// first failure if there was one. Never throws.
void EnqueueAll(std::vector<DeviceWork> work, const Fence& fence);

}  // namespace tensorkeep
