#pragma once

#include <deque>

#include "restore/read_plan.h"
#include "scheduler/engine.h"
#include "scheduler/job.h"

namespace tensorkeep {

struct ReadRequest {
  std::shared_ptr<const OpenCheckpoint> checkpoint;

  // No two overlap. Their memory is valid until the job has released it.
  std::vector<ReadTarget> targets;
  bool past_damage = false;    // Whether to read on after the first damage.
  bool fresh_targets = false;  // Whether the targets' pages are still untouched.
  CacheUse cache;
  std::shared_ptr<HeldChunks> held;  // What the targets hold from earlier reads, or null.
};

// Does a small read on this thread, if the cache has all that it needs. Otherwise it returns false,
// and a ReadJob has to do it, and report what went wrong.
bool TryToReadCached(const ReadRequest& request, Engine& engine);

// The restore pipeline. Neighbouring chunks are read in one piece, and then checked and decoded
// straight into their targets, while other pieces are being read. An extent keeps its memory until
// the GPUs among its targets have copied from it.
class ReadJob : public Job {
 public:
  explicit ReadJob(ReadRequest request);

  // Damage does not fail the job. At most one entry per array; valid once the job is done.
  const std::vector<Damage>& damage() const { return damage_; }

 private:
  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock);
  bool NeedsCallerMemory() const override REQUIRES(engine_lock) { return !Finished(); }
  bool Finished() const override REQUIRES(engine_lock);
  void ReturnResources() override REQUIRES(engine_lock);

  // All that the tasks work on. The first fills it, and then each touches only its own extent.
  struct Work {
    void Plan();

    ReadRequest request;
    ReadPlan plan{*request.checkpoint, request.cache, request.held.get()};
    std::vector<Extent> extents;
    FreshPages pages;
  };

  void QueueExtent(Extent& extent) REQUIRES(engine_lock);
  std::optional<Task> NextCompare() REQUIRES(engine_lock);
  std::optional<Task> NextRead() REQUIRES(engine_lock);
  void FindCached(std::span<Piece> pieces) REQUIRES(engine_lock);
  void ReleaseCached(std::span<Piece> pieces) REQUIRES(engine_lock);
  void StartCachedExtents() REQUIRES(engine_lock);
  void AdvanceExtent(Extent& extent) REQUIRES(engine_lock);

  const bool past_damage_;
  std::shared_ptr<Work> work_ GUARDED_BY(engine_lock);  // Null after ReturnResources.
  bool planning_ GUARDED_BY(engine_lock) = false;
  bool planned_ GUARDED_BY(engine_lock) = false;
  // The extents that have no memory yet.
  std::deque<Extent*> to_compare_ GUARDED_BY(engine_lock);
  std::deque<Extent*> to_start_ GUARDED_BY(engine_lock);
  // The extents that hold memory, and wait for their next step.
  std::deque<Extent*> to_read_ GUARDED_BY(engine_lock);
  std::deque<Extent*> to_decode_ GUARDED_BY(engine_lock);
  std::set<uint32_t> damaged_arrays_ GUARDED_BY(engine_lock);
  std::vector<Damage> damage_;  // Guarded by the lock until the job is done.
};

}  // namespace tensorkeep
