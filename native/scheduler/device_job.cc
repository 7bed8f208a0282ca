#include "scheduler/device_job.h"

#include <algorithm>
#include <utility>

#include "slicing/chunk_grid.h"

namespace tensorkeep {
namespace {

// Each distinct source that overlaps `to`, taken from the same device if that has a replica.
std::vector<const Shard*> SourcesFor(const Shard& to, const Move& move, size_t rotation) {
  std::vector<const Shard*> sources;
  for (size_t i = 0; i < move.from.size(); ++i) {
    const Shard& from = move.from[(i + rotation) % move.from.size()];
    if (!Overlap(from.box, to.box, move.item_size)) continue;
    const auto twin = std::ranges::find(sources, from.box, &Shard::box);
    if (twin == sources.end()) {
      sources.push_back(&from);
    } else if (from.memory->device() == to.memory->device()) {
      *twin = &from;
    }
  }
  return sources;
}

DeviceWork CopyBetween(const std::shared_ptr<Memory>& from, const std::shared_ptr<Memory>& to,
                       Region region) {
  // The side that the host cannot reach does the copying.
  const bool down = from->address() == nullptr || to->device() == nullptr;
  Device* const device = (down ? from : to)->device();
  if (device == nullptr || (down && to->address() == nullptr)) {
    throw Error(Code::kInvalidArgument, "a transfer needs a device, and memory of the host's");
  }
  return {device, [from, to, down, region = std::move(region)] {
            if (down) {
              from->StartCopyToHost(region, to->address());
            } else {
              to->StartCopyFromHost(region, from->address());
            }
          }};
}

}  // namespace

DeviceJob::DeviceJob(const std::vector<Device*>& devices, std::function<void(const Fence&)> start)
    : start_(std::move(start)) {
  for (Device* device : devices) Claim(device);
}

std::optional<Task> DeviceJob::Next(Lane lane, Resources& /*resources*/) {
  if (lane != Lane::kCopy || Finished()) return std::nullopt;
  return Task{.start = std::exchange(start_, nullptr), .uses_caller_memory = true};
}

std::shared_ptr<Job> NewTransferJob(std::span<const Move> moves) {
  std::vector<Device*> devices;
  const auto work = std::make_shared<std::vector<DeviceWork>>();
  for (size_t rotation = 0; const Move& move : moves) {
    for (const Shard& from : move.from) devices.push_back(from.memory->device());
    for (const Shard& to : move.to) {
      devices.push_back(to.memory->device());
      for (const Shard* from : SourcesFor(to, move, rotation++)) {
        const std::optional<Region> whole = Overlap(from->box, to.box, move.item_size);
        for (Region& part : whole.value().Split(kMaxChunkBytes)) {
          work->push_back(CopyBetween(from->memory, to.memory, std::move(part)));
        }
      }
    }
  }
  return std::make_shared<DeviceJob>(
      devices, [work](const Fence& fence) { EnqueueAll(std::move(*work), fence); });
}

std::shared_ptr<Job> Turn::NewJob(Device& device) {
  return std::make_shared<DeviceJob>(std::vector{&device},
                                     [self = shared_from_this()](const Fence& fence) {
                                       std::unique_lock lock(self->mutex_);
                                       if (!self->ended_) {
                                         self->fence_ = fence;
                                         self->changed_.notify_all();
                                         return;
                                       }
                                       lock.unlock();
                                       fence(std::nullopt);
                                     });
}

bool Turn::WaitFor(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [&] { return fence_ || ended_; });
}

void Turn::End() {
  std::unique_lock lock(mutex_);
  ended_ = true;
  const Fence fence = std::exchange(fence_, nullptr);
  changed_.notify_all();
  lock.unlock();
  if (fence) fence(std::nullopt);
}

}  // namespace tensorkeep
