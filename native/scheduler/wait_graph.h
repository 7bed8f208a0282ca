#pragma once

#include <list>
#include <map>
#include <set>
#include <string>

#include "base/mutex.h"
#include "device/device.h"

// Every wait of one job for another, or for a caller's thread. docs/architecture.md explains why
// they all end.
namespace tensorkeep {

// In annotations, this stands for the lock of whichever engine a job was submitted to.
inline struct THREAD_SAFETY(capability("mutex")) EngineLock {
} engine_lock;

class Job;

// Names a thread outside the engine. Only such threads wait for jobs, and open gates.
using ThreadId = uint32_t;
inline constexpr ThreadId kNoThread = 0;

// What a job comes after: jobs that were submitted before it, but see WaitGraph::SetTarget.
struct Order {
  // A job is held back while this many are ahead of it in a queue that lets jobs overlap.
  static constexpr size_t kOverlap = 16;

  struct Series {
    std::string name;
    bool overlaps = false;
  };

  // Something that only a thread outside the engine can do, and then reports by Engine::OpenGate.
  struct Gate {
    ThreadId owner;
    std::string what;  // Ends the sentence "it would have to wait for".
    // The owner runs a dispatched function. The job holds its devices until then, and the function
    // may itself wait for any job that the owner submits.
    bool is_device_turn = false;
  };

  // The job touches memory only once earlier jobs have released these devices. That is the order of
  // work on a device.
  void Claim(Device* device) {
    if (device != nullptr) devices.insert(device);
  }
  void ClaimToWrite(const Memory& memory) {
    Claim(memory.device());
    if (memory.copies_by_dma()) gpu_writes.push_back(&memory);
  }
  std::set<Device*> devices;
  std::vector<const Memory*> gpu_writes;  // See Engine::PendingGpuWrites.

  // The job's work other than copying begins only once these jobs are done, and the earlier ones of
  // its series.
  std::vector<std::shared_ptr<Job>> after;
  std::optional<Series> series;

  // The storage that the job's I/O goes to, if it has any. Such a job also waits for one of
  // kOverlap places among that storage's jobs of about its size, which bounds open files. It gives
  // its place up for good when it begins to wait for something else.
  std::optional<std::string> storage;
  uint64_t bytes = 0;

  // Gives the path that it commits to, on an I/O thread. Jobs with one target commit in order.
  std::function<std::string()> find_target;

  std::optional<Gate> gate;  // Set until the gate is opened.
  ThreadId submitter = kNoThread;
};

enum class Milestone { kReleased, kDone };

// A job's own part of the graph.
struct Waits {
  using Queues = std::map<std::string, std::list<Job*>>;

  // What a queue holds back.
  enum class Kind { kDevice, kFindTarget, kSeries, kOverlappingSeries, kPlace, kCommit };

  struct Ticket {
    // The job that has to leave the queue before fewer than `limit` are ahead, or null.
    Job* Blocker(size_t limit) const;

    Kind kind;
    Queues::iterator queue;
    std::list<Job*>::iterator position;
  };

  bool IsFirst(Kind kind) const;
  bool Holds(Kind kind) const;
  bool HasDeviceTurn() const { return IsFirst(Kind::kDevice); }
  bool MayCommit() const { return IsFirst(Kind::kCommit); }

  std::vector<Ticket> tickets;
  std::set<Job*> predecessors;  // The jobs of Order::after that are not done.
  std::set<Job*> successors;
  bool predecessor_failed = false;
  bool has_begun = false;  // The job may compute and use files.
  bool has_awaited_peer = false;
};

class WaitGraph {
 public:
  struct Goal {
    const Job* job;
    Milestone milestone;
    auto operator<=>(const Goal&) const = default;
  };

  void Add(Job& job) REQUIRES(engine_lock);

  // Brings the job's waits up to date with its status. It and SetTarget append to `affected` the
  // jobs that may now go on.
  void Advance(Job& job, std::vector<Job*>& affected) REQUIRES(engine_lock);
  void SetTarget(Job& job, const std::string& target, std::vector<Job*>& affected)
      REQUIRES(engine_lock);

  // Notes what a thread is blocked on; with nothing, that it is not.
  void SetBlocked(ThreadId thread, std::optional<Goal> goal) REQUIRES(engine_lock);

  // A gate of the thread's own that has to open before the goal is reached, or null. If there is
  // one, the thread must not block.
  const Order::Gate* FindOwnGate(ThreadId thread, Goal goal) const REQUIRES(engine_lock);

 private:
  using Kind = Waits::Kind;

  void Join(Job& job, Kind kind, const std::string& name, const Job* before = nullptr)
      REQUIRES(engine_lock);
  void Leave(Job& job, Kind kind, std::vector<Job*>& affected) REQUIRES(engine_lock);
  static std::vector<const Job*> BlockersOfBeginning(const Job& job) REQUIRES(engine_lock);
  const Order::Gate* FindGate(ThreadId owner, Goal goal, bool dispatch_gates_only) const
      REQUIRES(engine_lock);

  Waits::Queues queues_ GUARDED_BY(engine_lock);  // Each in order, and none empty.
  std::set<const Job*> gated_ GUARDED_BY(engine_lock);
  std::map<ThreadId, std::set<const Job*>> submitted_ GUARDED_BY(engine_lock);
  std::map<ThreadId, Goal> blocked_ GUARDED_BY(engine_lock);
};

}  // namespace tensorkeep
