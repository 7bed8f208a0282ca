#pragma once

#include <condition_variable>
#include <deque>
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

  // Calls `use` with the memory of the cached chunks, if all are there. It runs without the lock.
  bool UseCached(std::span<const ChunkCache::Key> keys,
                 const std::function<void(size_t, const uint8_t*)>& use);
  void EraseCached(uint64_t owner);

  // The memory that jobs are yet to write by DMA. A snapshot on a device does not wait for jobs, so
  // it has to leave that out.
  std::set<const Memory*> PendingGpuWrites();

  // Starts threads if need be, and keeps the job until it is done. Never waits for another job.
  void Submit(const std::shared_ptr<Job>& job);

  // A job to submit that does nothing but come after all those that are running now. Null if
  // there are none.
  std::shared_ptr<Job> NewBarrier();

  // Fails the job, unless it is too late for that. By default with kAborted.
  void Abort(Job& job, std::optional<Error> why = std::nullopt);

  void OpenGate(Job& job);

  // These are false if the deadline came first. They throw kInvalidArgument rather than wait for
  // what only the waiting thread can do. The first helps with the snapshot meanwhile.
  bool WaitUntilReleased(Job& job, Waiter waiter = {});
  bool WaitUntilDone(Job& job, Waiter waiter = {});

  // Makes the waiter the owner of the job's gate, and waits until the job has its devices or is
  // done.
  bool WaitForDeviceTurn(Job& job, Waiter waiter = {});

  JobStatus Status(const Job& job);

 private:
  class Lock;

  // A task that counts as running, and so keeps its job from ending.
  struct Claimed {
    Job* job;
    Task task;
    Lane lane;
    size_t* permits = nullptr;  // The count of its storage's in which it has one.
  };

  void StartThreads() REQUIRES(engine_lock);
  void StartIoThread() REQUIRES(engine_lock);
  void Work(Lane lane, uint64_t generation);
  void Admit(const std::shared_ptr<Job>& job, Lock& lock) REQUIRES(engine_lock);
  bool WaitUntil(Job& job, Milestone milestone, Waiter waiter);

  // Claims all tasks that can run now, and wakes a thread for each. Waking is dear, above all in a
  // virtual machine, so no thread is woken to look for work. Call it after any change, once the
  // calling thread has claimed its own next task.
  void Dispatch(Lock& lock) REQUIRES(engine_lock);

  // The next task for an I/O thread, or for one that computes.
  std::optional<Claimed> Claim(Lane thread_kind, Lock& lock) REQUIRES(engine_lock);
  // The next task for a caller that waits for the job: first of all a copy whose thread has yet to
  // wake.
  std::optional<Claimed> ClaimCopy(Job& job, Lock& lock) REQUIRES(engine_lock);
  std::optional<Claimed> ClaimFrom(Job& job, Lane lane, Lock& lock) REQUIRES(engine_lock);
  std::optional<Task> NextTask(Job& job, Lane lane) REQUIRES(engine_lock);

  // Unlocks while the task runs.
  void Run(Claimed claimed, Lock& lock) REQUIRES(engine_lock);
  void Complete(Job& job, const Task& task, std::optional<Error> error, Lock& lock)
      REQUIRES(engine_lock);

  // Call when a job has changed. Moves it on, and all that were waiting for it.
  void Update(Job& job, Lock& lock) REQUIRES(engine_lock);
  void UpdateOne(Job& job, Lock& lock) REQUIRES(engine_lock);
  Clock::time_point TrimTime() const REQUIRES(engine_lock);
  void SleepOrTrim(Lock& lock) REQUIRES(engine_lock);

  std::mutex mutex_;  // Annotations call it engine_lock.

  std::condition_variable job_changed_;
  std::condition_variable compute_wanted_;
  std::condition_variable io_wanted_;

  // The resources of jobs from now on.
  std::shared_ptr<Resources> resources_ GUARDED_BY(engine_lock);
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
  // Tasks that wait for a thread to wake.
  std::deque<Claimed> ready_compute_ GUARDED_BY(engine_lock);
  std::deque<Claimed> ready_io_ GUARDED_BY(engine_lock);
  size_t compute_threads_ GUARDED_BY(engine_lock) = 0;
  size_t free_io_threads_ GUARDED_BY(engine_lock) = 0;
  size_t computing_ GUARDED_BY(engine_lock) = 0;  // Claimed tasks, also those of helping callers.
  std::optional<Clock::time_point> idle_since_ GUARDED_BY(engine_lock);
  // When a sleeping thread is going to wake, to trim idle memory.
  Clock::time_point trim_at_ GUARDED_BY(engine_lock) = Clock::time_point::max();
  Clock::duration usual_pause_ GUARDED_BY(engine_lock) = {};
};

}  // namespace tensorkeep
