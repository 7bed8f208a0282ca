#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "base/error.h"
#include "device/device.h"
#include "scheduler/arena.h"

namespace tensorkeep {

using Clock = std::chrono::steady_clock;

// The kinds of work. Copies go before other computation, since someone is waiting for them.
enum class Lane { kCopy, kCompute, kIo };

// One step of a job, a few milliseconds of computation or one blocking operation.
struct Task {
  // Runs on any thread, without the engine's lock. An exception fails the job.
  std::function<void()> run;
  // In place of `run`, for work on devices: the task lasts until the fence is told. If this
  // throws, it has started nothing.
  std::function<void(const Fence&)> start;
  // Runs afterwards under the lock, whether or not the task failed.
  std::function<void()> finish;
  bool uses_caller_memory = false;
};

class Job;

// What the engine shares between jobs. Guarded by its lock.
struct Resources {
  Arena staging;                         // Snapshots that wait to be encoded.
  Arena transfer;                        // Encoded chunks on their way to or from a file.
  std::list<std::shared_ptr<Job>> jobs;  // Oldest first.
};

struct JobStatus {
  bool released = false;  // The job will never touch the caller's memory again.
  bool done = false;
  uint64_t bytes_done = 0;
  std::optional<Error> error;  // The first failure. Final once `done`.
  Clock::duration until_released{};
  Clock::duration elapsed{};  // From its creation until `done`.
};

// A save or a read, as a state machine that hands out tasks. The engine calls every method under
// its lock, so a job has no locks of its own, and its tasks may touch only what they were given.
class Job : public std::enable_shared_from_this<Job> {
 public:
  virtual ~Job() = default;

  // Called under the engine's lock, on any thread, when the status has changed. Set before Submit.
  std::function<void()> on_change;

 protected:
  // The next task of this lane that can run now, if any.
  virtual std::optional<Task> Next(Lane lane, Resources& resources) = 0;

  // Whether tasks that use the caller's memory are still to be handed out.
  virtual bool NeedsCallerMemory() const = 0;

  // Whether Next has nothing more to hand out, ever. Asked only when no task is running.
  virtual bool Finished() const = 0;

  // Only so many jobs that do may run at a time.
  virtual bool UsesFiles() const { return true; }

  // False once it is too late to abort.
  virtual bool CanAbort() const { return true; }

  // Gives back all that it holds. Called once no task is running, when it has failed or finished.
  virtual void LetGo(Resources& resources) = 0;

  // Call before Submit. The job then copies and computes only once all earlier jobs have released
  // the device, and later ones wait until it has. That is the order of work on a device.
  void Claim(Device* device) {
    if (device != nullptr && std::ranges::find(devices_, device) == devices_.end())
      devices_.push_back(device);
  }

  bool failed() const { return status_.error.has_value(); }
  const std::optional<Error>& error() const { return status_.error; }
  void ReplaceError(const Error& error) { status_.error = error; }
  Clock::duration age() const { return Clock::now() - created_; }
  size_t running() const { return running_; }
  void AddProgress(uint64_t bytes) { status_.bytes_done += bytes; }

 private:
  friend class Engine;

  const Clock::time_point created_ = Clock::now();
  std::vector<Device*> devices_;  // Emptied when it is released.
  bool active_ = false;
  JobStatus status_;
  size_t running_ = 0;
  size_t running_on_caller_memory_ = 0;
};

}  // namespace tensorkeep
