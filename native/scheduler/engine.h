#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "scheduler/job.h"
#include "slicing/chunk_grid.h"

namespace tensorkeep {

// No task needs more transfer memory than this: an encoded chunk, and one more to assemble it in.
inline constexpr size_t kMaxTransferPerTask = 2 * kMaxChunkBytes + 64 * kKiB;
inline constexpr size_t kMinMemoryBudget = 16 * kMiB;

struct Settings {
  size_t threads = 1;  // That compute. Some more only wait for the disk.
  std::vector<size_t> cores;
  size_t memory_budget = kMinMemoryBudget;
  // How long idle memory is kept. By default it follows the pauses between saves.
  std::optional<std::chrono::milliseconds> idle_timeout;

  size_t reserved_bytes = 0;  // Of staging, made ready at once and never trimmed.

  size_t io_threads() const;
  bool operator==(const Settings&) const = default;
};

struct MemoryStats {
  size_t used = 0;
  size_t peak = 0;
  size_t pooled = 0;
  size_t staging_room = 0;
};

// Runs jobs on threads of its own, within a memory budget. Thread-safe.
class Engine {
 public:
  explicit Engine(Settings settings = {});

  // Waits for all jobs.
  ~Engine();

  // Waits for all jobs, returns their memory to the system, and starts the peak anew.
  void Configure(Settings settings);

  Settings settings();
  MemoryStats memory_stats();

  // Starts the threads if need be, and keeps the job until it is done.
  void Submit(const std::shared_ptr<Job>& job);

  // Fails the job with kAborted, unless it is too late for that.
  void Abort(Job& job);

  // Blocks until the job has let go of the caller's memory, and helps to copy meanwhile.
  // False if the deadline came first.
  bool WaitUntilReleased(const std::shared_ptr<Job>& job,
                         std::optional<Clock::time_point> deadline = std::nullopt);

  bool WaitUntilDone(Job& job, std::optional<Clock::time_point> deadline = std::nullopt);
  JobStatus Status(const Job& job);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void StartThreads();
  void StopThreads();
  void Work(Lane lane);

  // Each returns whether it ran a task, for which it unlocks meanwhile.
  bool RunAny(Lane lane, Lock& lock);
  bool RunNext(const std::shared_ptr<Job>& listed, Lane lane, Lock& lock);

  bool HasTurn(const Job& job) const;
  void Complete(Job& job, const Task& task, std::optional<Error> error);
  void Update(Job& job);
  void WakeWorkers();
  void SleepOrTrim(Lock& lock);

  // Held while threads start or stop, and taken before mutex_.
  std::mutex lifecycle_mutex_;
  std::vector<std::thread> threads_;

  // Guards everything below, and the state of every job. It is taken once per task, which covers
  // megabytes, so it is not contended.
  std::mutex mutex_;
  std::condition_variable compute_wanted_;
  std::condition_variable io_wanted_;
  std::condition_variable job_changed_;
  Settings settings_;
  Resources resources_;
  std::map<Device*, std::list<const Job*>> device_queues_;
  size_t computing_ = 0;  // Threads, the helping callers among them.
  size_t peak_ = 0;
  bool stopping_ = false;
  std::optional<Clock::time_point> idle_since_;
  Clock::duration usual_pause_{};
};

}  // namespace tensorkeep
