#pragma once

#include <condition_variable>
#include <queue>
#include <thread>

#include "scheduler/job.h"

namespace tensorkeep {

struct MemoryStats {
  size_t used = 0;
  size_t peak = 0;
  size_t pooled = 0;
};

// Who waits for a job, and for how long at most.
struct Waiter {
  ThreadId thread = kNoThread;
  Clock::time_point deadline = Clock::time_point::max();
};

// Runs jobs on threads of its own, within a memory budget. Thread-safe.
//
// It has one lock, which is taken once for each task. Tasks run without it, and nothing large is
// freed under it. Under it, only Job::on_change and the pools of memory take other locks.
class Engine {
 public:
  explicit Engine(Settings settings = {});

  // Waits for all jobs.
  ~Engine();

  // Replaces the threads and the memory, and starts the peak anew. Jobs that are running go on in
  // the old memory, which is returned to the system when they have ended: see NewBarrier.
  void Configure(Settings settings);

  Settings settings();
  MemoryStats memory_stats();
  std::shared_ptr<SparePool> spare_pool();

  // Calls `use` with the pages that Settings::reserved_bytes has made ready, if any.
  void ForEachReserved(const std::function<void(MutableBytes)>& use);

  // The memory that jobs are yet to write by DMA. A snapshot on a device does not wait for jobs, so
  // it has to leave that out.
  std::set<const Memory*> PendingGpuWrites();

  // The total time for which at least as many tasks ran, blocked ones too, as there are threads.
  Clock::duration parallel_time();

  // Starts threads if need be, and keeps the job until it is done. Never waits for another job.
  void Submit(const std::shared_ptr<Job>& job, std::optional<Milestone> hurry_until = {});

  // Says that somebody is waiting for the job, so neither it nor what it waits for runs in the
  // background until it has got that far. A blocking wait does this by itself.
  void Hurry(Job& job, Milestone until);

  // A job to submit that does nothing but come after all those that are running now. Null if
  // there are none.
  std::shared_ptr<Job> NewBarrier();

  // Fails the job, unless it is too late for that. By default with kAborted.
  void Abort(Job& job, std::optional<Error> why = std::nullopt);

  void OpenGate(Job& job);

  // These are false if the deadline came first. They throw kInvalidArgument rather than wait for
  // what only the waiting thread can do. The first helps to copy meanwhile.
  bool WaitUntilReleased(Job& job, Waiter waiter = {});
  bool WaitUntilDone(Job& job, Waiter waiter = {});

  // Makes the waiter the owner of the job's gate, and waits until the job has its devices or is
  // done.
  bool WaitForDeviceTurn(Job& job, Waiter waiter = {});

  JobStatus Status(const Job& job);

 private:
  class Lock;

  // The threads of one priority. The engine has two pools, since a thread cannot raise its priority
  // again.
  struct Pool {
    const bool is_background;
    std::condition_variable compute_wanted;
    std::condition_variable io_wanted;
    size_t compute_threads = 0;
    size_t free_io_threads = 0;
    size_t computing = 0;  // Threads, the helping callers among them.
  };

  void StartThreads(Pool& pool) REQUIRES(engine_lock);
  void StartIoThread(Pool& pool) REQUIRES(engine_lock);
  void Work(Pool& pool, Lane lane, uint64_t generation);
  bool WaitUntil(Job& job, Milestone milestone, Waiter waiter);

  // The pool that is to run the job's next task of that lane.
  Pool& PoolFor(const Job& job, Lane lane) REQUIRES(engine_lock);

  // For a job that has no task to give: if it is awaited and short of memory, the jobs that it
  // needs memory from leave the background.
  void HurryHoldersOfMemory(Job& job) REQUIRES(engine_lock);

  // Both return whether they ran a task, for which they unlock meanwhile.
  bool RunAny(Pool& pool, Lane lane, Lock& lock) REQUIRES(engine_lock);
  bool RunNext(Pool& pool, Job& job, Lane lane, Lock& lock) REQUIRES(engine_lock);
  std::optional<Task> NextTask(Job& job, Lane lane) REQUIRES(engine_lock);
  void Complete(Job& job, const Task& task, std::optional<Error> error, Lock& lock)
      REQUIRES(engine_lock);

  // Call before the number of running tasks changes.
  void CountParallelTime() REQUIRES(engine_lock);

  // Call when a job has changed. Moves it on, and all that were waiting for it.
  void Update(Job& job, Lock& lock) REQUIRES(engine_lock);
  void UpdateOne(Job& job, Lock& lock) REQUIRES(engine_lock);
  void WakeWorkers() REQUIRES(engine_lock);
  void SleepOrTrim(Lock& lock) REQUIRES(engine_lock);

  std::mutex mutex_;  // Annotations call it engine_lock.

  std::condition_variable job_changed_;

  std::shared_ptr<Resources> resources_ GUARDED_BY(engine_lock);  // For jobs from now on.
  WaitGraph graph_ GUARDED_BY(engine_lock);
  std::map<uint64_t, std::shared_ptr<Job>> jobs_ GUARDED_BY(engine_lock);  // By number.
  // The jobs that may have a task, in the order in which they are asked. For Lane::kCopy that is by
  // number. For the others they take turns, by `served_at_`, so a large job starves no small one.
  std::map<uint64_t, Job*> copying_ GUARDED_BY(engine_lock);
  std::map<uint64_t, Job*> working_ GUARDED_BY(engine_lock);
  std::vector<Job*> to_update_ GUARDED_BY(engine_lock);
  uint64_t last_number_ GUARDED_BY(engine_lock) = 0;

  std::vector<std::thread> threads_ GUARDED_BY(engine_lock);
  uint64_t generation_ GUARDED_BY(engine_lock) = 0;  // A thread of an earlier one ends.
  Pool foreground_ GUARDED_BY(engine_lock){false};
  Pool background_ GUARDED_BY(engine_lock){true};  // Has threads once a job has wanted them.
  // When jobs have to leave the background, the earliest first.
  std::priority_queue<Clock::time_point, std::vector<Clock::time_point>, std::greater<>>
      background_ends_ GUARDED_BY(engine_lock);
  size_t running_ GUARDED_BY(engine_lock) = 0;  // Tasks.
  Clock::duration parallel_time_ GUARDED_BY(engine_lock) = {};
  Clock::time_point counted_until_ GUARDED_BY(engine_lock);
  std::optional<Clock::time_point> idle_since_ GUARDED_BY(engine_lock);
  Clock::duration usual_pause_ GUARDED_BY(engine_lock) = {};
};

}  // namespace tensorkeep
