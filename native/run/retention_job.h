#pragma once

#include "run/retention.h"
#include "save/save_job.h"

namespace tensorkeep {

struct MirrorRequest {
  Tiers tiers;
  std::string step;
  Aftercare aftercare;
  std::shared_ptr<SaveJob> after;  // If this does not commit, there is nothing to do.
};

// Copies a step to a run's mirror, and then prunes both. The jobs of one run go one after the
// other, on few threads, so that a slow store never holds up the saves to the disk.
class MirrorJob : public Job {
 public:
  explicit MirrorJob(MirrorRequest request);

  // Valid once the job is done. A failure to prune does not fail the job.
  bool mirrored() const { return mirrored_; }
  const RetentionResult& aftercare() const { return aftercare_; }
  const std::optional<Error>& aftercare_error() const { return aftercare_error_; }

 private:
  enum class Phase { kWait, kCopy, kEnd, kDone };

  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return false; }
  bool Finished() const override { return phase_ == Phase::kDone; }
  bool UsesFiles() const override {
    return false;
  }  // Those that wait must not take a save's place.
  void LetGo(Resources& /*resources*/) override {}

  bool MustWait(const Resources& resources) const;
  Task CopyTask(Resources& resources);
  void End();

  const MirrorRequest request_;
  StepCopy copy_;
  Phase phase_ = Phase::kWait;
  bool begun_ = false;
  std::vector<std::string> files_;  // Still to be copied.
  bool mirrored_ = false;
  RetentionResult aftercare_;
  std::optional<Error> aftercare_error_;
};

}  // namespace tensorkeep
