#pragma once

#include <condition_variable>
#include <mutex>

#include "scheduler/job.h"

// Jobs that only take their turn on some devices, and need neither memory nor files of the engine.
namespace tensorkeep {

// Starts one piece of work when its turn has come, and keeps the devices until the fence.
class DeviceJob : public Job {
 public:
  DeviceJob(const std::vector<Device*>& devices, std::function<void(const Fence&)> start);

 private:
  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return !Finished(); }
  bool Finished() const override { return failed() || !start_; }
  bool UsesFiles() const override { return false; }
  void LetGo(Resources& /*resources*/) override { start_ = nullptr; }

  std::function<void(const Fence&)> start_;
};

// One array, to be copied from one set of shards to another.
struct Move {
  size_t item_size;
  std::vector<Shard> from;
  std::vector<Shard> to;
};

// Of each pair of shards that overlap, one must be on a device and one addressable by the host.
std::shared_ptr<Job> NewTransferJob(std::span<const Move> moves);

// Lends a device to a thread that the engine does not own, in the device's order. Thread-safe.
class Turn : public std::enable_shared_from_this<Turn> {
 public:
  // The job to submit.
  std::shared_ptr<Job> NewJob(Device& device);

  // Whether the turn has come, or has ended.
  bool WaitFor(Clock::duration timeout);

  // Lets the device go on. May be called at any time, and more than once.
  void End();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Fence fence_;  // Set while it is this one's turn.
  bool ended_ = false;
};

}  // namespace tensorkeep
