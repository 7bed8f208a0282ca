#include "scheduler/engine.h"

#include <algorithm>
#include <utility>

#include "system/thread.h"

namespace tensorkeep {
namespace {

// Later jobs only take their snapshots, which bounds open files and the cost of choosing a task.
constexpr size_t kActiveJobs = 16;

constexpr Clock::duration kMinIdleTimeout = std::chrono::seconds(30);
constexpr Clock::duration kMaxIdleTimeout = std::chrono::hours(1);

}  // namespace

size_t Settings::io_threads() const { return std::clamp<size_t>(threads, 4, 16); }

Engine::Engine(Settings settings) { Configure(std::move(settings)); }

Engine::~Engine() { StopThreads(); }

void Engine::Configure(Settings settings) {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  StopThreads();
  // Enough for every thread to hold a chunk, unless that leaves too little for snapshots.
  const size_t wanted = (settings.threads + settings.io_threads() + 1) * kMaxTransferPerTask / 2;
  const size_t transfer =
      std::max(kMaxTransferPerTask, std::min(wanted, settings.memory_budget / 2));
  const Lock lock(mutex_);
  resources_.transfer = Arena(transfer);
  resources_.staging = Arena(std::max(settings.memory_budget, transfer) - transfer);
  settings_ = std::move(settings);
  peak_ = 0;
  if (settings_.reserved_bytes == 0) return;
  // Padding takes a little more than the tensors.
  resources_.staging.Touch(settings_.reserved_bytes + settings_.reserved_bytes / 64);
  resources_.transfer.Touch(transfer);
}

Settings Engine::settings() {
  const Lock lock(mutex_);
  return settings_;
}

MemoryStats Engine::memory_stats() {
  const Lock lock(mutex_);
  return {.used = resources_.staging.lent() + resources_.transfer.lent(),
          .peak = peak_,
          .pooled = resources_.staging.touched() + resources_.transfer.touched(),
          .staging_room = resources_.staging.capacity() - resources_.staging.lent()};
}

void Engine::Submit(const std::shared_ptr<Job>& job) {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (threads_.empty()) StartThreads();
  const Lock lock(mutex_);
  if (idle_since_) {
    // Fades slowly, so that a quick restore between two saves does not hide their rhythm.
    usual_pause_ = std::max(Clock::now() - *idle_since_, usual_pause_ - usual_pause_ / 8);
    idle_since_.reset();
  }
  resources_.jobs.push_back(job);
  for (Device* device : job->devices_) device_queues_[device].push_back(job.get());
  Update(*job);
}

void Engine::Abort(Job& job) {
  const Lock lock(mutex_);
  if (job.status_.done || job.failed() || !job.CanAbort()) return;
  job.status_.error = Error(Code::kAborted, "it was aborted");
  Update(job);
}

bool Engine::WaitUntilReleased(const std::shared_ptr<Job>& job,
                               std::optional<Clock::time_point> deadline) {
  Lock lock(mutex_);
  while (!job->status_.released) {
    if (RunNext(job, Lane::kCopy, lock)) continue;
    if (!deadline) {
      job_changed_.wait(lock);
    } else if (job_changed_.wait_until(lock, *deadline) == std::cv_status::timeout) {
      break;
    }
  }
  return job->status_.released;
}

bool Engine::WaitUntilDone(Job& job, std::optional<Clock::time_point> deadline) {
  Lock lock(mutex_);
  const auto done = [&] { return job.status_.done; };
  if (deadline) return job_changed_.wait_until(lock, *deadline, done);
  job_changed_.wait(lock, done);
  return true;
}

JobStatus Engine::Status(const Job& job) {
  const Lock lock(mutex_);
  return job.status_;
}

void Engine::StartThreads() {
  try {
    threads_.reserve(settings_.threads + settings_.io_threads());
    for (size_t i = 0; i < settings_.threads; ++i) {
      threads_.push_back(StartThread({"tensorkeep", settings_.cores, /*yields_to_waker=*/true},
                                     [this] { Work(Lane::kCompute); }));
    }
    for (size_t i = 0; i < settings_.io_threads(); ++i) {
      threads_.push_back(
          StartThread({"tensorkeep-io", settings_.cores}, [this] { Work(Lane::kIo); }));
    }
  } catch (...) {
    StopThreads();
    throw;
  }
}

void Engine::StopThreads() {
  Lock lock(mutex_);
  job_changed_.wait(lock, [&] { return resources_.jobs.empty(); });
  stopping_ = true;
  compute_wanted_.notify_all();
  io_wanted_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  lock.lock();
  stopping_ = false;
}

void Engine::Work(Lane lane) {
  Lock lock(mutex_);
  while (!stopping_) {
    if (lane == Lane::kIo) {
      if (!RunAny(Lane::kIo, lock)) io_wanted_.wait(lock);
    } else if (computing_ >= settings_.threads ||
               !(RunAny(Lane::kCopy, lock) || RunAny(Lane::kCompute, lock))) {
      SleepOrTrim(lock);
    }
  }
}

bool Engine::RunAny(Lane lane, Lock& lock) {
  size_t position = 0;
  for (const std::shared_ptr<Job>& job : resources_.jobs) {
    // One that waits for a device takes no place. One that has had a place keeps it, since it may
    // hold buffers that the older ones need.
    if (lane != Lane::kCopy && job->UsesFiles() && HasTurn(*job)) {
      job->active_ |= position++ < kActiveJobs;
      if (!job->active_) continue;
    }
    if (RunNext(job, lane, lock)) return true;
  }
  return false;
}

bool Engine::RunNext(const std::shared_ptr<Job>& listed, Lane lane, Lock& lock) {
  if (lane != Lane::kIo && !HasTurn(*listed)) return false;
  const std::shared_ptr<Job> job = listed->shared_from_this();  // It may leave the list meanwhile.
  std::optional<Task> task;
  try {
    task = job->Next(lane, resources_);
  } catch (...) {
    if (!job->failed()) job->status_.error = CurrentError();
    Update(*job);
    return true;
  }
  if (!task) return false;

  const size_t computes = lane == Lane::kIo ? 0 : 1;
  computing_ += computes;
  job->running_on_caller_memory_ += task->uses_caller_memory ? 1 : 0;
  ++job->running_;
  peak_ = std::max(peak_, resources_.staging.lent() + resources_.transfer.lent());
  WakeWorkers();  // There may be more, and each thread that finds some wakes the next.

  lock.unlock();
  std::optional<Error> error;
  const std::function<void(const Fence&)> start = std::exchange(task->start, nullptr);
  try {
    if (start) {
      start([this, job, started = *task](std::optional<Error> outcome) {
        const Lock relock(mutex_);
        Complete(*job, started, std::move(outcome));
      });
    } else {
      task->run();
    }
  } catch (...) {
    error = CurrentError();
  }
  lock.lock();

  computing_ -= computes;
  if (!start || error) Complete(*job, *task, std::move(error));
  WakeWorkers();
  return true;
}

bool Engine::HasTurn(const Job& job) const {
  return std::ranges::all_of(
      job.devices_, [&](Device* device) { return device_queues_.at(device).front() == &job; });
}

void Engine::Complete(Job& job, const Task& task, std::optional<Error> error) {
  job.running_on_caller_memory_ -= task.uses_caller_memory ? 1 : 0;
  --job.running_;
  if (error && !job.failed()) job.status_.error = std::move(error);
  if (task.finish) task.finish();
  Update(job);
}

void Engine::Update(Job& job) {
  JobStatus& status = job.status_;
  if (!status.released) status.until_released = job.age();
  status.released =
      job.running_on_caller_memory_ == 0 && (job.failed() || !job.NeedsCallerMemory());
  if (status.released) {
    for (Device* device : std::exchange(job.devices_, {})) {
      std::list<const Job*>& queue = device_queues_[device];
      queue.erase(std::ranges::find(queue, &job));
    }
  }
  if (job.running_ == 0 && (job.failed() || job.Finished())) job.LetGo(resources_);
  if (job.running_ == 0 && job.Finished()) {
    status.done = true;
    status.elapsed = job.age();
    // Whoever called holds the job too, so this does not destroy it.
    resources_.jobs.erase(std::ranges::find(resources_.jobs, &job, &std::shared_ptr<Job>::get));
    if (resources_.jobs.empty()) idle_since_ = Clock::now();
  }
  if (job.on_change) job.on_change();
  job_changed_.notify_all();
  WakeWorkers();
}

void Engine::WakeWorkers() {
  if (computing_ < settings_.threads) compute_wanted_.notify_one();
  io_wanted_.notify_one();
}

void Engine::SleepOrTrim(Lock& lock) {
  if (!idle_since_ || settings_.reserved_bytes > 0 ||
      resources_.staging.touched() + resources_.transfer.touched() == 0) {
    compute_wanted_.wait(lock);
    return;
  }
  const Clock::duration timeout =
      settings_.idle_timeout ? Clock::duration(*settings_.idle_timeout)
                             : std::clamp(2 * usual_pause_, kMinIdleTimeout, kMaxIdleTimeout);
  const Clock::time_point deadline = *idle_since_ + timeout;
  if (Clock::now() < deadline) {
    compute_wanted_.wait_until(lock, deadline);
    return;
  }
  {
    const Pages staging = resources_.staging.Trim();
    const Pages transfer = resources_.transfer.Trim();
    lock.unlock();  // Unmapping gigabytes takes a while.
  }
  lock.lock();
}

}  // namespace tensorkeep
