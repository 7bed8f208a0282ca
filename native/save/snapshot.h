#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <map>

#include "base/bytes.h"
#include "device/host_memory.h"
#include "device/spare_pool.h"
#include "save/save_plan.h"

namespace tensorkeep {

// For each array on devices, the memory of each slot of its placement; null in other processes'.
using ShardMemories = std::map<uint32_t, std::vector<std::shared_ptr<Memory>>>;

// A copy, in their own devices' spare memory, of those batches of a save that fit there. Only the
// slices that a device is to bring to the host are copied, so replicas share the room that it
// takes. Immutable.
class DeviceSnapshot {
 public:
  struct Request {
    std::shared_ptr<SparePool> pool;
    std::set<const Memory*> being_written;  // Batches that read these are left out.
  };

  // Where the first byte of a slice is.
  struct Place {
    const Memory* block = nullptr;
    size_t offset = 0;
  };

  DeviceSnapshot() = default;

  // Starts the copies, as Device::StartSpareCopies does.
  DeviceSnapshot(const SavePlan& plan, const ShardMemories& shards, const Request& request);

  // The place's block is null for a slice that was left out. A batch has all of its slices here, or
  // none.
  Place PlaceOf(const SavePlan::Chunk& chunk, size_t nth_slice) const {
    const size_t slice = chunk.first_slice + nth_slice;
    return slice < places_.size() ? places_[slice] : Place();
  }

 private:
  std::vector<std::shared_ptr<Memory>> blocks_;
  std::vector<Place> places_;  // By the plan's number of the slice.
};

// Memory of the host's that a save is promised when it starts, and is given later: a GPU's buffer,
// once it is mapped. Set comes before the save's gate opens, and nothing reads it until then.
class LateMemory : public AddressableMemory {
 public:
  explicit LateMemory(size_t size) : AddressableMemory(nullptr, nullptr, size) {}

  // `data` must stay valid until the save has ended.
  void Set(uint8_t* data) { set_address(data); }
};

// Where the bytes of a save are, and how batches of them reach the host's buffers. Thread-safe.
// It must outlive the copies that it starts.
class Snapshot {
 public:
  struct Sources {
    // The bytes of each of the plan's arrays; null for one that is on devices.
    std::vector<const uint8_t*> host;
    ShardMemories shards;
    bool pin_buffers = false;
    std::optional<DeviceSnapshot::Request> on_devices;
  };

  // Starts the snapshot on the devices, if one is asked for.
  Snapshot(std::shared_ptr<const SavePlan> plan, Sources sources);

  // Whether the batch is part of that, and so has no more need of the caller's memory.
  bool IsInSpareMemory(const Batch& batch) const;

  // The devices whose memory is yet to be read.
  std::set<Device*> Devices() const;

  // Lays out a batch's chunks in `to`, as the plan has them.
  void CopyFromHost(const Batch& batch, MutableBytes to) const;
  void StartCopyFromDevices(const Batch& batch, MutableBytes to, const Fence& fence);
  bool CopiesByDma(const Batch& batch) const;

  // One chunk of an array that needs no device to copy it, where it is, or assembled in `scratch`
  // if it is not in one piece.
  const uint8_t* ChunkInPlace(const SavePlan::Chunk& chunk, MutableBytes scratch) const;

  // The shard of a chunk's first slice, or null if its device has to copy it.
  const uint8_t* ShardInPlace(const SavePlan::Chunk& chunk) const;

  // Whether a batch is only compared with others, and needs no copy for that.
  bool IsCheckedInPlace(const Batch& batch) const;

  // The devices' names, by the numbers that the placements give them.
  const std::map<size_t, std::string>& device_names() const { return device_names_; }

  bool pinning_refused() const { return pinning_refused_; }

 private:
  // Zeroes what no slice of the chunk is going to fill.
  void ClearGaps(const SavePlan::Chunk& chunk, uint8_t* place) const;
  std::map<size_t, std::string> DeviceNames() const;

  const std::shared_ptr<const SavePlan> plan_;
  Sources sources_;
  const std::map<size_t, std::string> device_names_;
  DeviceSnapshot on_devices_;
  std::atomic<bool> pinning_refused_ = false;
};

// A SnapshotChoice decides, batch by batch, whether a snapshot encodes or only copies. Encoding at
// once is less work in all, but the caller waits for it. So a save copies first where it has
// measured that encoding takes much longer: on a slow processor, or with data that needs a search
// for matches. Not thread-safe.
class SnapshotChoice {
 public:
  enum class Way { kEncode, kCopy };

  Way Next() const {
    // A core copies 5 to 25 GB/s, so encoding at over 3.3 GB/s is never much slower.
    constexpr double kFastNsPerByte = 0.3;
    constexpr double kMostSlowdown = 3;
    constexpr size_t kCopiesBetweenTrials = 15;  // The next tensors may be of another kind.
    const double encoding = std::ranges::min(encodings_);
    const bool is_slow = encoding > kFastNsPerByte && encoding > kMostSlowdown * copy_;
    return is_slow && copies_in_a_row_ < kCopiesBetweenTrials ? Way::kCopy : Way::kEncode;
  }

  void NoteStart(Way way) { copies_in_a_row_ = way == Way::kCopy ? copies_in_a_row_ + 1 : 0; }

  void NoteTime(Way way, size_t bytes, std::chrono::nanoseconds time) {
    if (bytes < 128 * kKiB) return;  // The time is mostly that of waking up.
    const double pace = static_cast<double>(time.count()) / static_cast<double>(bytes);
    (way == Way::kCopy ? copy_ : encodings_[encoded_++ % encodings_.size()]) = pace;
  }

 private:
  // Nanoseconds for each byte. The best of the last few encodings counts, since a thread can lose
  // its core during any one.
  std::array<double, 3> encodings_{};
  double copy_ = 0;
  size_t encoded_ = 0;
  size_t copies_in_a_row_ = 0;
};

}  // namespace tensorkeep
