#include "scheduler/engine.h"

#include <algorithm>
#include <utility>

#include "scheduler/job.h"
#include "system/abort_scope.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

constexpr size_t kSyncPermits = 64;  // For each storage.
constexpr Clock::duration kMinIdleTimeout = std::chrono::seconds(30);
constexpr Clock::duration kMaxIdleTimeout = std::chrono::hours(1);

}  // namespace

// Holds the engine's lock, and destroys what it is given only after it has let go of that.
class THREAD_SAFETY(scoped_lockable) Engine::Lock {
 public:
  explicit Lock(Engine& engine) THREAD_SAFETY(acquire_capability(engine_lock))
      : lock_(engine.mutex_) {}
  ~Lock() THREAD_SAFETY(release_capability()) { Unlock(); }

  // Wakes a thread once the lock is free, since the thread would otherwise wait for that next.
  void Wake(std::condition_variable& sleepers) { to_wake_.push_back(&sleepers); }
  void WakeNow() {
    for (std::condition_variable* sleepers : to_wake_) sleepers->notify_one();
    to_wake_.clear();
  }

  template <typename T>
  void Drop(T value) {
    dropped_.push_back(std::make_shared<T>(std::move(value)));
  }

  // `work` must not throw.
  void Without(const auto& work) {
    Unlock();
    work();
    lock_.lock();
  }

  // May wake for no reason. False after the deadline.
  bool Wait(std::condition_variable& change,
            Clock::time_point deadline = Clock::time_point::max()) {
    if (!dropped_.empty() || !to_wake_.empty()) {
      Without([] {});
    } else if (deadline == Clock::time_point::max()) {
      change.wait(lock_);
    } else {
      change.wait_until(lock_, deadline);
    }
    return Clock::now() < deadline;
  }

 private:
  void Unlock() {
    lock_.unlock();
    WakeNow();
    dropped_.clear();
  }

  std::vector<std::shared_ptr<void>> dropped_;
  std::vector<std::condition_variable*> to_wake_;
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
    compute_threads_ = free_io_threads_ = 0;
    compute_wanted_.notify_all();
    io_wanted_.notify_all();
    try {
      // Running jobs get their new threads before the old ones are joined, since one of those may
      // be stuck on a store.
      if (!jobs_.empty()) StartThreads();
    } catch (const Error&) {
      Dispatch(
          lock);  // To those that did start. The rest are tried below, once the old ones are gone.
    }
  }
  for (std::thread& thread : retired) thread.join();
  const auto reserved =
      settings.reserved_bytes > 0 ? std::make_shared<Resources>(std::move(settings)) : nullptr;
  if (reserved) reserved->Reserve();
  Lock lock(*this);
  // Another thread may have configured the engine meanwhile, and then its settings stand.
  if (reserved && generation == generation_) lock.Drop(std::exchange(resources_, reserved));
  if (!jobs_.empty()) StartThreads();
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
      ranges = {kept->staging.reserved_pages(), kept->transfer.reserved_pages()};
  }
  for (const MutableBytes pages : ranges) use(pages);
}

bool Engine::UseCached(std::span<const ChunkCache::Key> keys,
                       const std::function<void(size_t, const uint8_t*)>& use) {
  std::vector<ChunkCache::Entry*> entries;
  entries.reserve(keys.size());
  std::shared_ptr<Resources> kept;  // It outlives the lock, since it may be the last reference.
  Lock lock(*this);
  kept = resources_;
  for (const ChunkCache::Key& key : keys) {
    ChunkCache::Entry* const entry = kept->cache.Lookup(key);
    if (entry == nullptr) break;
    entries.push_back(entry);
  }
  std::exception_ptr error;
  if (entries.size() == keys.size()) {
    lock.Without([&] {
      try {
        for (size_t i = 0; i < entries.size(); ++i) use(i, entries[i]->memory.data());
      } catch (...) {
        error = std::current_exception();
      }
    });
  }
  for (ChunkCache::Entry* entry : entries) kept->cache.Release(*entry);
  // The pins may have kept a thread from trimming.
  if (idle_since_ && trim_at_ > TrimTime() && resources_->CanTrim()) lock.Wake(compute_wanted_);
  if (error) std::rethrow_exception(error);
  return entries.size() == keys.size();
}

void Engine::EraseCached(uint64_t owner) {
  const Lock lock(*this);
  resources_->cache.Erase(owner);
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

void Engine::Submit(const std::shared_ptr<Job>& job) {
  Lock lock(*this);
  StartThreads();
  if (idle_since_) {
    // Fades slowly, so that a quick restore between two saves does not hide their rhythm.
    usual_pause_ = std::max(Clock::now() - *idle_since_, usual_pause_ - usual_pause_ / 8);
    idle_since_.reset();
  }
  Admit(job, lock);
  Update(*job, lock);
  Dispatch(lock);
}

void Engine::Admit(const std::shared_ptr<Job>& job, Lock& lock) {
  job->number_ = job->served_at_ = ++last_number_;
  job->resources_ = resources_;
  if (job->order.storage) ++(job->storage_ = &resources_->storages[*job->order.storage])->jobs;
  jobs_.emplace(job->number_, job);
  graph_.Add(*job);
  lock.Drop(std::exchange(job->order.after, {}));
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
  job.was_aborted_ = true;
  job.status_.aborted = !why;
  job.status_.error = std::move(why).value_or(Error(Code::kAborted, "it was aborted"));
  Update(job, lock);
  Dispatch(lock);
}

void Engine::OpenGate(Job& job) {
  Lock lock(*this);
  job.order.gate.reset();
  Update(job, lock);
  Dispatch(lock);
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
  const Order::Gate* own_gate = nullptr;
  while (!reached) {
    if (std::optional<Claimed> claimed = helps ? ClaimCopy(job, lock) : std::nullopt) {
      Dispatch(lock);
      Run(std::move(*claimed), lock);
      continue;
    }
    Dispatch(lock);
    if (reached) break;
    // Asked after each change, since a job learns only on its way what it has to wait for.
    own_gate = graph_.FindOwnGate(waiter.thread, {&job, milestone});
    if (own_gate != nullptr || !lock.Wait(job_changed_, waiter.deadline)) break;
  }
  Dispatch(lock);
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

void Engine::StartThreads() {
  if (compute_threads_ == 0 && free_io_threads_ == 0) StartIoThread();
  for (const Settings& settings = resources_->settings; compute_threads_ < settings.threads;
       ++compute_threads_) {
    threads_.reserve(threads_.size() + 1);
    threads_.push_back(
        StartThread({"tensorkeep", settings.cores, /*yields_to_waker=*/true},
                    [this, generation = generation_] { Work(Lane::kCompute, generation); }));
  }
}

void Engine::StartIoThread() {
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(
      StartThread({"tensorkeep-io", resources_->settings.cores},
                  [this, generation = generation_] { Work(Lane::kIo, generation); }));
  ++free_io_threads_;
}

void Engine::Work(Lane lane, uint64_t generation) {
  const bool is_io = lane == Lane::kIo;
  Lock lock(*this);
  while (generation == generation_) {
    std::deque<Claimed>& ready = is_io ? ready_io_ : ready_compute_;
    if (ready.empty()) {
      if (std::optional<Claimed> claimed = Claim(lane, lock)) ready.push_back(std::move(*claimed));
    }
    if (ready.empty()) {
      Dispatch(lock);
      if (is_io)
        lock.Wait(io_wanted_);
      else
        SleepOrTrim(lock);
      continue;
    }
    Claimed claimed = std::move(ready.front());
    ready.pop_front();
    free_io_threads_ -= is_io ? 1 : 0;
    Dispatch(lock);
    Run(std::move(claimed), lock);
    free_io_threads_ += is_io && generation == generation_ ? 1 : 0;
  }
  Dispatch(lock);
}

void Engine::Dispatch(Lock& lock) {
  for (const Lane lane : {Lane::kCompute, Lane::kIo}) {
    while (std::optional<Claimed> claimed = Claim(lane, lock)) {
      (lane == Lane::kIo ? ready_io_ : ready_compute_).push_back(std::move(*claimed));
      lock.Wake(lane == Lane::kIo ? io_wanted_ : compute_wanted_);
    }
  }
  try {
    // No task waits for an I/O thread, since all the others may be stuck on one storage.
    while (free_io_threads_ < ready_io_.size()) StartIoThread();
  } catch (const std::exception&) {
    return;  // The system allows no more threads, so the storages share the present ones.
  }
}

std::optional<Engine::Claimed> Engine::Claim(Lane thread_kind, Lock& lock) {
  if (thread_kind != Lane::kIo && computing_ >= resources_->settings.threads) return std::nullopt;
  for (const Lane lane : {Lane::kCopy, thread_kind}) {
    if (lane == Lane::kCopy && thread_kind == Lane::kIo) continue;
    // The maps change with a claim, so the loop must end with the first.
    for (const auto& [key, job] : lane == Lane::kCopy ? copying_ : working_) {
      if (std::optional<Claimed> claimed = ClaimFrom(*job, lane, lock)) return claimed;
    }
  }
  return std::nullopt;
}

std::optional<Task> Engine::NextTask(Job& job, Lane lane) {
  if (lane == Lane::kCopy && !job.garbage_.empty()) {
    const auto garbage = std::make_shared<decltype(job.garbage_)>(std::exchange(job.garbage_, {}));
    return Task{.run = [garbage] { garbage->clear(); }, .uses_caller_memory = true};
  }
  if (lane == Lane::kIo && job.storage_ != nullptr && job.IsSyncing()) {
    if (job.storage_->syncs >= kSyncPermits && job.io_tasks_ > 0) return std::nullopt;
  } else if (lane == Lane::kIo && job.storage_ != nullptr) {
    // A job's first task may go over the limit, so that one read never waits for a large save's
    // writes.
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

std::optional<Engine::Claimed> Engine::ClaimCopy(Job& job, Lock& lock) {
  const auto ready = std::ranges::find_if(ready_compute_, [&](const Claimed& claimed) {
    return claimed.job == &job && claimed.lane == Lane::kCopy;
  });
  if (ready == ready_compute_.end())
    return copying_.contains(job.number_) ? ClaimFrom(job, Lane::kCopy, lock) : std::nullopt;
  Claimed claimed = std::move(*ready);
  ready_compute_.erase(ready);
  return claimed;
}

std::optional<Engine::Claimed> Engine::ClaimFrom(Job& job, Lane lane, Lock& lock) {
  std::optional<Task> task;
  try {
    task = NextTask(job, lane);
  } catch (...) {
    // The job fails at once, and the task brings the rest up to date.
    if (!job.failed()) job.status_.error = CurrentError();
    task = Task{.run = [] {}};
  }
  if (!task) return std::nullopt;

  Claimed claimed{&job, std::move(*task), lane};
  // A task that is only started holds neither its thread nor a permit for long.
  if (lane == Lane::kIo && claimed.task.run && job.storage_ != nullptr) {
    claimed.permits = claimed.task.is_sync ? &job.storage_->syncs : &job.storage_->io_tasks;
    ++*claimed.permits;
    ++job.io_tasks_;
  }
  job.running_on_caller_memory_ += claimed.task.uses_caller_memory ? 1 : 0;
  ++job.running_;
  computing_ += lane == Lane::kIo ? 0 : 1;
  job.resources_->peak = std::max(job.resources_->peak, job.resources_->used());
  if (lane != Lane::kCopy) {
    working_.erase(job.served_at_);
    working_.emplace(job.served_at_ = ++last_number_, &job);
  }
  if (lane == Lane::kIo && claimed.task.start) {
    job.waits_.has_awaited_peer = true;
    Update(job, lock);
  }
  return claimed;
}

void Engine::Run(Claimed claimed, Lock& lock) {
  Job& job = *claimed.job;
  Task& task = claimed.task;
  std::optional<Error> error;
  const bool has_fence = task.start != nullptr;
  lock.Without([&] {
    const AbortScope scope(&job.was_aborted_);
    try {
      if (!has_fence) return std::exchange(task.run, nullptr)();
      const auto start = std::exchange(task.start, nullptr);
      start([this, kept = job.shared_from_this(), started = task](std::optional<Error> outcome) {
        Lock relock(*this);
        Complete(*kept, started, std::move(outcome), relock);
        Dispatch(relock);
        relock.WakeNow();  // The engine may be gone once the lock is free.
      });
    } catch (...) {
      error = CurrentError();
    }
  });

  computing_ -= claimed.lane == Lane::kIo ? 0 : 1;
  if (claimed.permits != nullptr) {
    --*claimed.permits;
    --job.io_tasks_;
  }
  // Once a fence has been handed out, the job may be gone.
  if (!has_fence || error) Complete(job, task, std::move(error), lock);
}

void Engine::Complete(Job& job, const Task& task, std::optional<Error> error, Lock& lock) {
  job.running_on_caller_memory_ -= task.uses_caller_memory ? 1 : 0;
  --job.running_;
  if (error && !job.failed()) job.status_.error = std::move(error);
  if (task.finish) task.finish();
  Update(job, lock);
}

void Engine::Update(Job& job, Lock& lock) {
  for (to_update_.push_back(&job); !to_update_.empty();) {
    Job& next = *to_update_.back();
    to_update_.pop_back();
    if (!next.status_.done) UpdateOne(next, lock);
  }
  job_changed_.notify_all();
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
    for (const std::shared_ptr<Job>& next : std::exchange(job.follow_ups_, {})) {
      Admit(next, lock);
      to_update_.push_back(next.get());
    }
    if (jobs_.empty()) {
      idle_since_ = Clock::now();
      // A thread that is waiting to trim looks again when its time is up.
      if (trim_at_ > TrimTime() && resources_->CanTrim()) lock.Wake(compute_wanted_);
    }
  }
  const auto stage = std::tuple(status.released, job.failed(), status.done);
  if (job.on_change && (std::exchange(job.reported_stage_, stage) != stage || job.reports_progress))
    job.on_change();
}

Clock::time_point Engine::TrimTime() const {
  const std::optional<std::chrono::milliseconds>& given = resources_->settings.idle_timeout;
  return idle_since_.value_or(Clock::now()) +
         (given ? Clock::duration(*given)
                : std::clamp(2 * usual_pause_, kMinIdleTimeout, kMaxIdleTimeout));
}

// One sleeping thread keeps the time.
void Engine::SleepOrTrim(Lock& lock) {
  if (!idle_since_ || !resources_->CanTrim() || trim_at_ <= TrimTime()) {
    lock.Wait(compute_wanted_);
    return;
  }
  if (const Clock::time_point deadline = TrimTime(); Clock::now() < deadline) {
    trim_at_ = deadline;
    lock.Wait(compute_wanted_, deadline);
    if (trim_at_ == deadline) trim_at_ = Clock::time_point::max();
    return;
  }
  resources_->cache.Clear();
  lock.Drop(resources_->staging.Trim());
  lock.Drop(resources_->transfer.Trim());
  lock.Drop(resources_->spare->Trim());
}

}  // namespace tensorkeep
