#pragma once

#include "save/publisher.h"
#include "scheduler/engine.h"

namespace tensorkeep {

// The save pipeline. Each batch is copied to staging, encoded, and written, with all three stages
// running at once on different batches. When staging is full, batches are encoded straight from
// the caller's memory instead (or, from a device, through the buffer that they are encoded into),
// so a save never waits for room that only it could free. Held batches are always encoded in place.
class SaveJob : public Job {
 public:
  SaveJob(Storage& storage, SaveRequest request, const Settings& settings);

  // Valid once the job is done.
  const SaveResult& result() const { return result_; }

 private:
  // What the I/O threads are doing.
  enum class Phase { kQueue, kOpen, kWrite, kClose, kCommit, kEnd };

  // A batch on its way, with the memory that it has been lent so far.
  struct InFlightBatch {
    ItemSave* item;
    const Batch* batch;
    MutableBytes staging;
    MutableBytes transfer;
    MutableBytes snapshot;  // In one of those two; empty if it is encoded where it is.
    size_t size = 0;        // Of the encoded chunks, with padding.
  };

  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return !waiting_.empty(); }
  bool Finished() const override { return phase_ == Phase::kEnd && stages_.empty(); }
  bool CanAbort() const override { return phase_ < Phase::kCommit; }
  void LetGo(Resources& resources) override;

  std::optional<Task> NextCopy(Resources& resources);
  Task CopyTask(InFlightBatch flight);
  std::deque<InFlightBatch>* QueueToEncode();
  std::optional<Task> NextEncode(Resources& resources);
  std::optional<Task> NextIo(Resources& resources);
  bool TryNextPhase(Resources& resources);
  std::optional<Task> NextOfStage();
  std::optional<Task> NextWrite(Resources& resources);
  void CountLeftCaller(ItemSave& item);
  void CountWritten(InFlightBatch& flight, Resources& resources);
  bool IsFollower() const { return request_.cluster && !request_.cluster->is_primary; }
  bool FollowsSave(const Resources& resources,
                   const std::function<bool(const SaveJob&)>& test) const;

  SaveRequest request_;  // Without its items.
  std::vector<std::unique_ptr<ItemSave>> items_;
  SaveResult result_;
  std::unique_ptr<Publisher> publisher_;

  Phase phase_ = Phase::kQueue;
  Publisher::Stages stages_;  // What is left of the phase.
  size_t running_of_stage_ = 0;
  std::string target_;  // Empty until it is known.
  std::deque<InFlightBatch> waiting_;
  size_t copying_ = 0;  // On the host's cores. Copies by DMA overlap with encoding.
  std::deque<InFlightBatch> staged_;
  std::deque<InFlightBatch> held_;
  bool held_has_arrived_;
  std::deque<InFlightBatch> encoded_;
  size_t unwritten_ = 0;
};

}  // namespace tensorkeep
