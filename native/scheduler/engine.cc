#include "scheduler/engine.h"

#include <algorithm>
#include <utility>

#include "scheduler/call_job.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

constexpr Clock::duration kMinIdleTimeout = std::chrono::seconds(30);
constexpr Clock::duration kMaxIdleTimeout = std::chrono::hours(1);

}  // namespace

// Holds the engine's lock, and destroys what it is given only after it has let go of that.
class THREAD_SAFETY(scoped_lockable) Engine::Lock {
 public:
  explicit Lock(Engine& engine) THREAD_SAFETY(acquire_capability(engine_lock))
      : lock_(engine.mutex_) {}
  ~Lock() THREAD_SAFETY(release_capability()) {}

  template <typename T>
  void Drop(T value) {
    dropped_.push_back(std::make_shared<T>(std::move(value)));
  }

  // `work` must not throw.
  void Without(const auto& work) {
    lock_.unlock();
    dropped_.clear();
    work();
    lock_.lock();
  }

  // May wake for no reason. False after the deadline.
  bool Wait(std::condition_variable& change,
            Clock::time_point deadline = Clock::time_point::max()) {
    if (!dropped_.empty()) {
      Without([] {});
    } else if (deadline == Clock::time_point::max()) {
      change.wait(lock_);
    } else {
      change.wait_until(lock_, deadline);
    }
    return Clock::now() < deadline;
  }

 private:
  std::vector<std::shared_ptr<void>> dropped_;  // First, so that it is destroyed last.
  std::unique_lock<std::mutex> lock_;
};

Engine::Engine(Settings settings) { Configure(std::move(settings)); }

Engine::~Engine() {
  {
    Lock lock(*this);
    while (!jobs_.empty()) lock.Wait(job_changed_);
  }
  Configure({});
}

void Engine::Configure(Settings settings) {
  std::vector<std::thread> retired;
  uint64_t generation = 0;
  {
    Lock lock(*this);
    lock.Drop(std::exchange(resources_, std::make_shared<Resources>(settings)));
    retired.swap(threads_);
    generation = ++generation_;
    for (Pool* pool : {&foreground_, &background_}) {
      pool->compute_threads = pool->free_io_threads = 0;
      pool->compute_wanted.notify_all();
      pool->io_wanted.notify_all();
    }
    try {
      // Running jobs get their new threads before the old ones are joined, since one of those may
      // be stuck on a store.
      if (!jobs_.empty()) StartThreads(foreground_);
    } catch (const Error&) {
      WakeWorkers();  // Those that did start. The rest are tried below, once the old ones are gone.
    }
  }
  for (std::thread& thread : retired) thread.join();
  const auto reserved =
      settings.reserved_bytes > 0 ? std::make_shared<Resources>(std::move(settings)) : nullptr;
  if (reserved) reserved->Reserve();
  Lock lock(*this);
  // Another thread may have configured the engine meanwhile, and then its settings stand.
  if (reserved && generation == generation_) lock.Drop(std::exchange(resources_, reserved));
  if (!jobs_.empty()) StartThreads(foreground_);
}

Settings Engine::settings() {
  const Lock lock(*this);
  return resources_->settings;
}

MemoryStats Engine::memory_stats() {
  const Lock lock(*this);
  return {resources_->used(), resources_->peak, resources_->pooled()};
}

std::shared_ptr<SparePool> Engine::spare_pool() {
  const Lock lock(*this);
  return resources_->spare;
}

void Engine::ForEachReserved(const std::function<void(MutableBytes)>& use) {
  std::shared_ptr<Resources> kept;  // Reserved pages are never trimmed, only replaced.
  std::vector<MutableBytes> ranges;
  {
    const Lock lock(*this);
    kept = resources_;
    if (kept->settings.reserved_bytes > 0)
      ranges = {kept->staging.touched_pages(), kept->transfer.touched_pages()};
  }
  for (const MutableBytes pages : ranges) use(pages);
}

std::set<const Memory*> Engine::PendingGpuWrites() {
  std::set<const Memory*> pending;
  const Lock lock(*this);
  for (const auto& [number, job] : jobs_) {
    if (!job->status_.released)
      pending.insert(job->order.gpu_writes.begin(), job->order.gpu_writes.end());
  }
  return pending;
}

Clock::duration Engine::parallel_time() {
  const Lock lock(*this);
  return parallel_time_;
}

void Engine::Submit(const std::shared_ptr<Job>& job, std::optional<Milestone> hurry_until) {
  Lock lock(*this);
  StartThreads(foreground_);
  try {
    if (job->background_time() > Clock::duration()) {
      StartThreads(background_);
      background_ends_.push(job->created_ + job->background_time());
      // A thread of the foreground has to take note of the deadline: see SleepOrTrim.
      foreground_.compute_wanted.notify_one();
    }
  } catch (const Error&) {
    hurry_until = Milestone::kDone;  // The system allows no more threads.
  }
  if (idle_since_) {
    // Fades slowly, so that a quick restore between two saves does not hide their rhythm.
    usual_pause_ = std::max(Clock::now() - *idle_since_, usual_pause_ - usual_pause_ / 8);
    idle_since_.reset();
  }
  job->number_ = job->served_at_ = ++last_number_;
  job->resources_ = resources_;
  if (job->order.storage) ++(job->storage_ = &resources_->storages[*job->order.storage])->jobs;
  jobs_.emplace(job->number_, job);
  graph_.Add(*job);
  if (hurry_until) WaitGraph::Hurry(*job, *hurry_until);
  lock.Drop(std::exchange(job->order.after, {}));
  Update(*job, lock);
}

std::shared_ptr<Job> Engine::NewBarrier() {
  auto barrier = std::make_shared<CallJob>(Task{.run = [] {}});
  const Lock lock(*this);
  for (const auto& [number, job] : jobs_) barrier->order.after.push_back(job);
  return jobs_.empty() ? nullptr : barrier;
}

void Engine::Abort(Job& job, std::optional<Error> why) {
  Lock lock(*this);
  if (job.status_.done || job.failed() || !job.CanAbort()) return;
  job.status_.aborted = !why;
  job.status_.error = std::move(why).value_or(Error(Code::kAborted, "it was aborted"));
  Update(job, lock);
}

void Engine::Hurry(Job& job, Milestone until) {
  const Lock lock(*this);
  WaitGraph::Hurry(job, until);
  if (background_.compute_threads > 0) WakeWorkers();
}

void Engine::OpenGate(Job& job) {
  Lock lock(*this);
  job.order.gate.reset();
  Update(job, lock);
}

bool Engine::WaitUntilReleased(Job& job, Waiter waiter) {
  return WaitUntil(job, Milestone::kReleased, waiter);
}

bool Engine::WaitUntilDone(Job& job, Waiter waiter) {
  return WaitUntil(job, Milestone::kDone, waiter);
}

bool Engine::WaitUntil(Job& job, Milestone milestone, Waiter waiter) {
  Lock lock(*this);
  const bool helps = milestone == Milestone::kReleased;
  const bool& reached = helps ? job.status_.released : job.status_.done;
  graph_.SetBlocked(waiter.thread, {{&job, milestone}});
  WaitGraph::Hurry(job, milestone);
  WakeWorkers();
  const Order::Gate* own_gate = nullptr;
  while (!reached) {
    if (helps && copying_.contains(job.number_) && RunNext(foreground_, job, Lane::kCopy, lock))
      continue;
    // Asked after each change, since a job learns only on its way what it has to wait for.
    own_gate = graph_.FindOwnGate(waiter.thread, {&job, milestone});
    if (own_gate != nullptr || !lock.Wait(job_changed_, waiter.deadline)) break;
  }
  graph_.SetBlocked(waiter.thread, std::nullopt);
  if (own_gate != nullptr)
    throw Error(Code::kInvalidArgument, "it would have to wait for " + own_gate->what);
  return reached;
}

bool Engine::WaitForDeviceTurn(Job& job, Waiter waiter) {
  Lock lock(*this);
  if (job.order.gate) job.order.gate->owner = waiter.thread;
  while (!job.waits_.HasDeviceTurn() && lock.Wait(job_changed_, waiter.deadline)) {
  }
  return job.waits_.HasDeviceTurn();
}

JobStatus Engine::Status(const Job& job) {
  const Lock lock(*this);
  return job.status_;
}

void Engine::StartThreads(Pool& pool) {
  if (pool.compute_threads == 0 && pool.free_io_threads == 0) StartIoThread(pool);
  for (const Settings& settings = resources_->settings; pool.compute_threads < settings.threads;
       ++pool.compute_threads) {
    threads_.reserve(threads_.size() + 1);
    threads_.push_back(StartThread(
        {"tensorkeep", settings.cores, /*yields_to_waker=*/true, pool.is_background},
        [this, &pool, generation = generation_] { Work(pool, Lane::kCompute, generation); }));
  }
}

void Engine::StartIoThread(Pool& pool) {
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(StartThread(
      {"tensorkeep-io", resources_->settings.cores, pool.is_background, pool.is_background},
      [this, &pool, generation = generation_] { Work(pool, Lane::kIo, generation); }));
  ++pool.free_io_threads;
}

void Engine::Work(Pool& pool, Lane lane, uint64_t generation) {
  Lock lock(*this);
  while (generation == generation_) {
    if (lane == Lane::kIo) {
      if (!RunAny(pool, Lane::kIo, lock)) lock.Wait(pool.io_wanted);
    } else if (pool.computing < resources_->settings.threads &&
               (RunAny(pool, Lane::kCopy, lock) || RunAny(pool, Lane::kCompute, lock))) {
      continue;
    } else if (pool.is_background) {
      lock.Wait(pool.compute_wanted);
    } else {
      SleepOrTrim(lock);
    }
  }
}

Engine::Pool& Engine::PoolFor(const Job& job, Lane lane) {
  const bool frees_garbage = lane == Lane::kCopy && !job.garbage_.empty();
  const bool is_background = background_.compute_threads > 0 && !job.failed() && !frees_garbage &&
                             !job.is_awaited() && job.MayRunInBackground(lane) &&
                             job.age() < job.background_time();
  return is_background ? background_ : foreground_;
}

bool Engine::RunAny(Pool& pool, Lane lane, Lock& lock) {
  // The maps change while a task runs, so the loop must end with the first.
  for (const auto& [key, job] : lane == Lane::kCopy ? copying_ : working_) {
    if (&PoolFor(*job, lane) == &pool && RunNext(pool, *job, lane, lock)) return true;
  }
  return false;
}

void Engine::HurryHoldersOfMemory(Job& job) {
  if (background_.compute_threads == 0 || !job.is_awaited()) return;
  bool any =
      job.copies() == Job::Copies::kOutOfStaging && WaitGraph::Hurry(job, Milestone::kReleased);
  if (job.lacks_transfer_) {
    for (const auto& [key, other] : working_) {
      if (other != &job && other->storage_ == job.storage_ &&
          other->background_time() > other->age())
        any |= WaitGraph::Hurry(*other, Milestone::kDone);
    }
  }
  if (any) WakeWorkers();
}

std::optional<Task> Engine::NextTask(Job& job, Lane lane) {
  if (lane == Lane::kCopy && !job.garbage_.empty()) {
    const auto garbage = std::make_shared<decltype(job.garbage_)>(std::exchange(job.garbage_, {}));
    return Task{.run = [garbage] { garbage->clear(); }, .uses_caller_memory = true};
  }
  if (lane == Lane::kIo && job.storage_ != nullptr) {
    // A job's first task may go over the limit, so that one read never waits for a large save's
    // syncs.
    const size_t permits = job.resources_->settings.io_permits(*job.order.storage);
    if (job.storage_->io_tasks >= permits * (job.io_tasks_ == 0 ? 2 : 1)) return std::nullopt;
  }
  if (lane == Lane::kCopy || job.waits_.has_begun || job.failed()) return job.Next(lane);
  if (lane != Lane::kIo || !job.order.find_target) return std::nullopt;
  const auto target = std::make_shared<std::string>();
  return Task{
      .run = [target, find = std::exchange(job.order.find_target, nullptr)] { *target = find(); },
      .finish =
          [this, target, &job]() REQUIRES(engine_lock) {
            if (!job.failed()) graph_.SetTarget(job, *target, to_update_);
          }};
}

bool Engine::RunNext(Pool& pool, Job& job, Lane lane, Lock& lock) {
  std::optional<Task> task;
  try {
    task = NextTask(job, lane);
  } catch (...) {
    if (!job.failed()) job.status_.error = CurrentError();
    Update(job, lock);
    return true;
  }
  if (!task) {
    HurryHoldersOfMemory(job);
    return false;
  }

  const bool is_io = lane == Lane::kIo;
  const uint64_t generation = generation_;
  // A task that is only started holds neither its thread nor a permit for long.
  const size_t permits = is_io && task->run && job.storage_ != nullptr ? 1 : 0;
  if (permits > 0) ++job.storage_->io_tasks;
  job.io_tasks_ += permits;
  job.running_on_caller_memory_ += task->uses_caller_memory ? 1 : 0;
  ++job.running_;
  CountParallelTime();
  ++running_;
  job.resources_->peak = std::max(job.resources_->peak, job.resources_->used());
  if (lane != Lane::kCopy) {
    working_.erase(job.served_at_);
    working_.emplace(job.served_at_ = ++last_number_, &job);
  }
  if (is_io && task->start) {
    job.waits_.has_awaited_peer = true;
    Update(job, lock);
  }
  pool.computing += is_io ? 0 : 1;
  try {
    // One I/O thread is always free, since all the others may be stuck on one storage.
    if (is_io && --pool.free_io_threads == 0) StartIoThread(pool);
  } catch (const std::exception&) {
    WakeWorkers();  // The system allows no more threads, so the storages share the present ones.
  }
  WakeWorkers();  // There may be more tasks, and each thread that finds one wakes the next.

  std::optional<Error> error;
  const bool has_fence = task->start != nullptr;
  lock.Without([&] {
    try {
      if (!has_fence) return std::exchange(task->run, nullptr)();
      const auto start = std::exchange(task->start, nullptr);
      start([this, kept = job.shared_from_this(), started = *task](std::optional<Error> outcome) {
        Lock relock(*this);
        Complete(*kept, started, std::move(outcome), relock);
      });
    } catch (...) {
      error = CurrentError();
    }
  });

  pool.computing -= is_io ? 0 : 1;
  if (is_io && generation == generation_) ++pool.free_io_threads;
  if (permits > 0) {
    --job.storage_->io_tasks;
    --job.io_tasks_;
  }
  // Once a fence has been handed out, the job may be gone.
  if (!has_fence || error) Complete(job, *task, std::move(error), lock);
  WakeWorkers();
  return true;
}

void Engine::Complete(Job& job, const Task& task, std::optional<Error> error, Lock& lock) {
  job.running_on_caller_memory_ -= task.uses_caller_memory ? 1 : 0;
  --job.running_;
  CountParallelTime();
  --running_;
  if (error && !job.failed()) job.status_.error = std::move(error);
  if (task.finish) task.finish();
  Update(job, lock);
}

void Engine::CountParallelTime() {
  const Clock::time_point since = std::exchange(counted_until_, Clock::now());
  if (running_ >= resources_->settings.threads) parallel_time_ += counted_until_ - since;
}

void Engine::Update(Job& job, Lock& lock) {
  for (to_update_.push_back(&job); !to_update_.empty();) {
    Job& next = *to_update_.back();
    to_update_.pop_back();
    if (!next.status_.done) UpdateOne(next, lock);
  }
  job_changed_.notify_all();
  WakeWorkers();
}

void Engine::UpdateOne(Job& job, Lock& lock) {
  JobStatus& status = job.status_;
  // The job may no longer need the transfer memory that it asked for. If it does, it asks again.
  if (job.storage_ != nullptr && job.storage_->next_served == &job)
    job.storage_->next_served = nullptr;
  if (job.running_ == 0 && (job.failed() || job.Finished())) job.ReturnResources();
  const bool garbage_is_freed = job.garbage_.empty();
  if (!status.released) {
    status.until_released = job.age();
    status.released = garbage_is_freed && job.running_on_caller_memory_ == 0 &&
                      (job.failed() || !job.NeedsCallerMemory());
  }
  status.done = garbage_is_freed && job.running_ == 0 && job.Finished();
  graph_.Advance(job, to_update_);

  const Waits& waits = job.waits_;
  const bool copies = !job.failed() && job.copies() != Job::Copies::kNone && waits.HasDeviceTurn();
  const bool finds_target =
      waits.Holds(Waits::Kind::kFindTarget) && waits.IsFirst(Waits::Kind::kFindTarget);
  const auto list = [&](std::map<uint64_t, Job*>& jobs, uint64_t key, bool belongs)
                        REQUIRES(engine_lock) {
                          if (belongs && !status.done) {
                            jobs.try_emplace(key, &job);
                          } else {
                            jobs.erase(key);
                          }
                        };
  list(copying_, job.number_, copies || !garbage_is_freed);
  list(working_, job.served_at_, waits.has_begun || job.failed() || finds_target);

  if (status.done) {
    status.elapsed = job.age();
    if (job.order.storage) lock.Drop(job.resources_->EndJobOn(*job.order.storage));
    job.storage_ = nullptr;
    lock.Drop(std::move(job.resources_));
    // The job lives until the lock is released, so pointers to it in `to_update_` stay valid.
    lock.Drop(jobs_.extract(job.number_));
    if (jobs_.empty()) {
      idle_since_ = Clock::now();
      background_ends_ = {};
    }
  }
  if (job.on_change) job.on_change();
}

void Engine::WakeWorkers() {
  // A thread that wakes for nothing takes a core from the caller, so only pools with jobs are told.
  const auto has_jobs = [&](Pool& pool, Lane lane) REQUIRES(engine_lock) {
    if (background_.compute_threads == 0 || jobs_.empty()) return !pool.is_background;
    return std::ranges::any_of(lane == Lane::kCopy ? copying_ : working_,
                               [&](const auto& entry) REQUIRES(engine_lock) {
                                 return &PoolFor(*entry.second, lane) == &pool;
                               });
  };
  for (Pool* pool : {&foreground_, &background_}) {
    if (pool->computing < resources_->settings.threads &&
        (has_jobs(*pool, Lane::kCopy) || has_jobs(*pool, Lane::kCompute))) {
      pool->compute_wanted.notify_one();
    }
    if (has_jobs(*pool, Lane::kIo)) pool->io_wanted.notify_one();
  }
}

void Engine::SleepOrTrim(Lock& lock) {
  const Settings& settings = resources_->settings;
  if (!idle_since_ || settings.reserved_bytes > 0 || resources_->pooled() == 0) {
    // Threads of the background may be getting no time at all, so this one keeps their deadline.
    if (!background_ends_.empty() && background_ends_.top() <= Clock::now()) {
      background_ends_.pop();
      WakeWorkers();
      return;
    }
    const auto deadline =
        background_ends_.empty() ? Clock::time_point::max() : background_ends_.top();
    lock.Wait(foreground_.compute_wanted, deadline);
    return;
  }
  const Clock::duration timeout =
      settings.idle_timeout ? Clock::duration(*settings.idle_timeout)
                            : std::clamp(2 * usual_pause_, kMinIdleTimeout, kMaxIdleTimeout);
  if (Clock::now() < *idle_since_ + timeout) {
    lock.Wait(foreground_.compute_wanted, *idle_since_ + timeout);
    return;
  }
  lock.Drop(resources_->staging.Trim());
  lock.Drop(resources_->transfer.Trim());
  lock.Drop(resources_->spare->Trim());
}

}  // namespace tensorkeep
