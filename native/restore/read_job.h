#pragma once

#include <deque>

#include "restore/read_plan.h"
#include "scheduler/engine.h"

namespace tensorkeep {

struct ReadRequest {
  std::shared_ptr<const OpenCheckpoint> checkpoint;
  std::vector<ArrayType> types;  // One for each of the index's documents.
  // No two overlap. Their memory is valid until the job has released it.
  std::vector<ReadTarget> targets;
  bool past_damage = false;    // Whether to read on after the first damage.
  bool fresh_targets = false;  // Whether the targets' pages are still untouched.
};

// The restore pipeline. Neighbouring chunks are read in one piece, and then checked and decoded
// straight into their targets, while other pieces are being read.
class ReadJob : public Job {
 public:
  explicit ReadJob(ReadRequest request);

  // Damage does not fail the job. At most one entry per array; valid once the job is done.
  const std::vector<Damage>& damage() const { return damage_; }

 private:
  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return !Finished(); }
  bool Finished() const override;
  void LetGo(Resources& resources) override;

  void Plan();
  std::optional<Task> NextRead(Resources& resources);
  void MoveOn(Extent& extent, Resources& resources);

  ReadRequest request_;
  std::optional<ReadPlan> plan_;
  std::vector<Extent> extents_;  // A task touches only its own.

  bool planning_ = false;
  bool planned_ = false;
  size_t next_extent_ = 0;
  // Those that hold memory, and wait for their next step.
  std::deque<Extent*> to_read_;
  std::deque<Extent*> to_decode_;
  std::vector<Damage> damage_;
  std::vector<bool> array_is_damaged_;
};

}  // namespace tensorkeep
