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

class TransferJob : public Job {
 public:
  explicit TransferJob(std::vector<DeviceWork> work)
      : work_(std::make_shared<std::vector<DeviceWork>>(std::move(work))) {}

 private:
  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock) {
    if (lane != Lane::kCopy || Finished()) return std::nullopt;
    return Task{.start = [work = std::exchange(work_, nullptr)](
                             const Fence& fence) { EnqueueAll(std::move(*work), fence); },
                .uses_caller_memory = true};
  }

  bool Finished() const override REQUIRES(engine_lock) { return failed() || !work_; }
  bool NeedsCallerMemory() const override REQUIRES(engine_lock) { return !Finished(); }
  Copies copies() const override REQUIRES(engine_lock) {
    return work_ ? Copies::kSome : Copies::kNone;
  }
  void ReturnResources() override REQUIRES(engine_lock) {
    if (work_) Discard(std::move(work_));
  }

  std::shared_ptr<std::vector<DeviceWork>> work_ GUARDED_BY(engine_lock);
};

class DeviceTurn : public Job {
  std::optional<Task> Next(Lane /*lane*/) override { return std::nullopt; }
  bool Finished() const override REQUIRES(engine_lock) { return failed() || gate_is_open(); }
  bool NeedsCallerMemory() const override REQUIRES(engine_lock) { return !Finished(); }
};

}  // namespace

std::shared_ptr<Job> NewTransferJob(std::span<const Move> moves) {
  Order order;
  std::vector<DeviceWork> work;
  for (size_t rotation = 0; const Move& move : moves) {
    for (const Shard& from : move.from) order.Claim(from.memory->device());
    for (const Shard& to : move.to) {
      order.ClaimToWrite(*to.memory);
      for (const Shard* from : SourcesFor(to, move, rotation++)) {
        const std::optional<Region> whole = Overlap(from->box, to.box, move.item_size);
        for (Region& part : whole.value().Split(kMaxChunkBytes)) {
          work.push_back(CopyBetween(from->memory, to.memory, std::move(part)));
        }
      }
    }
  }
  auto job = std::make_shared<TransferJob>(std::move(work));
  job->order = std::move(order);
  return job;
}

std::shared_ptr<Job> NewDeviceTurn(Device& device, ThreadId owner) {
  auto job = std::make_shared<DeviceTurn>();
  job->order.Claim(&device);
  job->order.gate = {
      owner, "the end of the dispatched function that calls it; call it before runOn() or after",
      true};
  return job;
}

}  // namespace tensorkeep
