#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "scheduler/resources.h"
#include "scheduler/wait_graph.h"
#include "system/service.h"

namespace tensorkeep {

using Clock = std::chrono::steady_clock;

// The kinds of work. Copies go before other computation, since a caller is waiting for them.
enum class Lane { kCopy, kCompute, kIo };

// One step of a job: a few milliseconds of computation, or one blocking operation.
struct Task {
  // Runs on any thread, without the engine's lock. An exception fails the job.
  std::function<void()> run;
  // In place of `run`, for work that holds no thread: the task lasts until the fence is told. If
  // this throws, it has started nothing. In Lane::kIo, it means a wait for another process.
  std::function<void(const Fence&)> start;
  // Runs afterwards under the lock, whether or not the task failed.
  std::function<void()> finish;
  bool uses_caller_memory = false;
  bool is_sync = false;  // Syncs have permits of their own, so that a commit can make all at once.
};

struct JobStatus {
  bool released = false;  // The job will never touch the caller's memory again.
  bool done = false;
  bool aborted = false;  // `error` came from Engine::Abort, and not from a task or another process.
  uint64_t bytes_done = 0;
  std::optional<Error> error;  // The first failure. Final once `done`.
  Clock::duration until_released{};
  Clock::duration elapsed{};  // From its creation until `done`.
};

// A piece of work, as a state machine that hands out tasks. The engine calls every method under its
// lock, so a job has no locks of its own. A job knows no other job: `order` says all that it waits
// for. The engine asks for copies once it has its devices, and for other tasks once it has begun.
// The job itself asks MayCommit() and gate_is_open().
class Job : public std::enable_shared_from_this<Job> {
 public:
  virtual ~Job() = default;

  // Set these before Submit. `on_change` is called under the engine's lock, on any thread, when the
  // job has been released, has failed or is done; with `reports_progress`, after each task.
  Order order;
  std::function<void()> on_change;
  std::atomic<bool> reports_progress = false;

 protected:
  // The next task of this lane that can run now, if any. Also asked after a failure, to clean up.
  virtual std::optional<Task> Next(Lane lane) REQUIRES(engine_lock) = 0;

  // Whether Next has nothing more to hand out, ever. Asked only when no task is running.
  virtual bool Finished() const REQUIRES(engine_lock) = 0;

  // Whether tasks that use the caller's memory are still to be handed out.
  virtual bool NeedsCallerMemory() const REQUIRES(engine_lock) { return false; }

  // Whether Lane::kCopy has tasks that will release the caller's memory without any file.
  enum class Copies { kNone, kSome, kOutOfStaging };
  virtual Copies copies() const REQUIRES(engine_lock) { return Copies::kNone; }

  // Whether nothing is left to do until MayCommit().
  virtual bool IsReadyToCommit() const REQUIRES(engine_lock) { return false; }

  // Whether its next I/O task is a sync.
  virtual bool IsSyncing() const REQUIRES(engine_lock) { return false; }

  // False once it is too late to abort.
  virtual bool CanAbort() const REQUIRES(engine_lock) { return true; }

  // Gives back all that it holds. Called whenever it has failed or finished and no task is running.
  virtual void ReturnResources() REQUIRES(engine_lock) {}

  // Has `value` destroyed without the lock, since unmapping a tensor would stop every thread. The
  // job is neither released nor done until then.
  template <typename T>
  void Discard(T value) REQUIRES(engine_lock) {
    garbage_.push_back(std::make_shared<T>(std::move(value)));
  }

  // Has `job` submitted as this one ends, for work that nobody need wait for.
  void FollowWith(std::shared_ptr<Job> job) REQUIRES(engine_lock) {
    follow_ups_.push_back(std::move(job));
  }

  Arena& staging() REQUIRES(engine_lock) { return resources_->staging; }
  ChunkCache& cache() REQUIRES(engine_lock) { return resources_->cache; }
  void ClaimTransfer() REQUIRES(engine_lock) {
    resources_->ClaimTransfer(*storage_, *order.storage);
  }

  // Empty if there is no room yet. Take it only for work that then waits for nothing but this
  // job's storage: other jobs on that storage cannot go on without it.
  MutableBytes TryTakeTransfer(size_t size) REQUIRES(engine_lock) {
    if (storage_->next_served != nullptr && storage_->next_served != this) return {};
    ClaimTransfer();
    Arena& arena = storage_->transfer != nullptr ? *storage_->transfer : storage_->fallback;
    const MutableBytes piece = arena.TryTake(size).value_or(MutableBytes());
    storage_->next_served = piece.empty() ? this : nullptr;
    return piece;
  }

  void GiveTransfer(MutableBytes& piece) REQUIRES(engine_lock) {
    if (!piece.empty())
      (storage_->fallback.Owns(piece) ? storage_->fallback : *storage_->transfer).Give(piece);
  }

  bool MayCommit() const REQUIRES(engine_lock) { return waits_.MayCommit(); }
  bool gate_is_open() const REQUIRES(engine_lock) { return !order.gate; }
  bool predecessor_failed() const REQUIRES(engine_lock) { return waits_.predecessor_failed; }
  bool failed() const REQUIRES(engine_lock) { return status_.error.has_value(); }
  const std::optional<Error>& error() const REQUIRES(engine_lock) { return status_.error; }
  size_t running() const REQUIRES(engine_lock) { return running_; }
  void AddProgress(uint64_t bytes) REQUIRES(engine_lock) { status_.bytes_done += bytes; }
  Clock::duration age() const { return Clock::now() - created_; }

  void ReplaceError(const Error& error) REQUIRES(engine_lock) {
    status_.error = error;
    status_.aborted &= error.code() == Code::kAborted;
  }

 private:
  friend class Engine;
  friend class WaitGraph;

  const Clock::time_point created_ = Clock::now();
  std::atomic<bool> was_aborted_ = false;  // The flag for the AbortScope of its tasks.
  JobStatus status_ GUARDED_BY(engine_lock);
  std::tuple<bool, bool, bool> reported_stage_ GUARDED_BY(engine_lock);  // At the last `on_change`.
  Waits waits_ GUARDED_BY(engine_lock);
  std::shared_ptr<Resources> resources_ GUARDED_BY(engine_lock);  // From Submit until it is done.
  StorageUse* storage_ GUARDED_BY(engine_lock) = nullptr;
  std::vector<std::shared_ptr<void>> garbage_ GUARDED_BY(engine_lock);
  uint64_t number_ GUARDED_BY(engine_lock) = 0;     // In the order of submission.
  uint64_t served_at_ GUARDED_BY(engine_lock) = 0;  // When it last had a task, on the same count.
  size_t running_ GUARDED_BY(engine_lock) = 0;
  size_t running_on_caller_memory_ GUARDED_BY(engine_lock) = 0;
  size_t io_tasks_ GUARDED_BY(engine_lock) = 0;
  std::vector<std::shared_ptr<Job>> follow_ups_ GUARDED_BY(engine_lock);
};

// One task on an I/O thread. If it blocks, say on what in `order.storage`.
class CallJob : public Job {
 public:
  explicit CallJob(Task task) : call_(std::move(task)) {}

 private:
  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock) {
    if (lane != Lane::kIo || Finished()) return std::nullopt;
    return std::exchange(call_, std::nullopt);
  }

  bool Finished() const override REQUIRES(engine_lock) { return failed() || !call_; }

  std::optional<Task> call_ GUARDED_BY(engine_lock);
};

// Asks a service, and holds no thread while it waits. The request is made when the task starts.
// `hear` gets the outcome on any thread, must not throw, and returns how the task ends.
inline Task ServiceTask(Service& service, std::function<ServiceRequest()> request,
                        std::function<std::optional<Error>(ServiceOutcome)> hear) {
  return {.start = [&service, request = std::move(request),
                    hear = std::move(hear)](const Fence& fence) {
    service.Send(request(),
                 [hear, fence](ServiceOutcome outcome) { fence(hear(std::move(outcome))); });
  }};
}

}  // namespace tensorkeep
