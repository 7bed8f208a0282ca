#pragma once

#include <atomic>
#include <map>

#include "save/device_snapshot.h"

namespace tensorkeep {

// Memory of the host's that a save is promised when it starts, and is given later: a GPU's buffer,
// once it is mapped. Set comes before the save's gate opens, and nothing reads it until then.
class LateMemory : public Memory {
 public:
  explicit LateMemory(size_t size) : Memory(nullptr, size) {}

  // `data` must stay valid until the save has ended.
  void Set(uint8_t* data) { data_ = data; }

  uint8_t* address() const override { return data_; }
  void CopyToHost(const Region& region, uint8_t* host) const override {
    CopyRegion(region, data_, host);
  }
  void CopyFromHost(const Region& region, const uint8_t* host) override {
    CopyRegion(region, host, data_);
  }

 private:
  uint8_t* data_ = nullptr;
};

// Where the bytes of a save are, and how batches of them reach the host's buffers. Thread-safe.
// It must outlive the copies that it starts.
class Snapshot {
 public:
  struct Sources {
    // One for each of the plan's arrays; null for one that is on devices.
    std::vector<const uint8_t*> host;
    ShardMemories shards;
    bool compare_replicas = false;
    bool pin_buffers = false;
    std::optional<DeviceSnapshot::Request> on_devices;
  };

  // Starts the snapshot on the devices, if one is asked for.
  Snapshot(std::shared_ptr<const SavePlan> plan, Sources sources);

  // Whether the batch is part of that, and so has no more need of the caller's memory.
  bool IsInSpareMemory(const Batch& batch) const;

  // Those whose memory is yet to be read.
  std::set<Device*> Devices() const;

  // Lays out a batch's chunks in `to`, as the plan has them.
  void CopyFromHost(const Batch& batch, MutableBytes to) const;
  void StartCopyFromDevices(const Batch& batch, MutableBytes to, const Fence& fence);
  bool CopiesByDma(const Batch& batch) const;

  // One chunk of an array that needs no device to copy it, where it is, or assembled in `scratch`
  // if it is not in one piece.
  const uint8_t* ChunkInPlace(const SavePlan::Chunk& chunk, MutableBytes scratch) const;

  bool pinning_refused() const { return pinning_refused_; }

 private:
  // Zeroes what no slice of the chunk is going to fill.
  void ClearGaps(const SavePlan::Chunk& chunk, uint8_t* place) const;
  std::vector<DeviceWork> Comparisons(const Batch& batch, MutableBytes copied) const;

  const std::shared_ptr<const SavePlan> plan_;
  Sources sources_;
  DeviceSnapshot on_devices_;
  std::atomic<bool> pinning_refused_ = false;
};

}  // namespace tensorkeep
