#pragma once

#include "run/run.h"
#include "run/step_copy.h"
#include "scheduler/job.h"

namespace tensorkeep {

// Steps go by their paths in `run`, also where their copies are meant.
struct RetentionRequest {
  std::shared_ptr<Run> run;
  std::shared_ptr<Run> mirror;  // May be null.
  std::string step;             // The step to copy to the mirror, or "".
  // Pruning explains the rest.
  std::vector<StepOutline> expired;
  std::vector<std::string> needed;
  std::map<std::string, size_t> late_metrics;
  std::vector<Ranking> rankings;
};

struct RetentionResult {
  bool mirrored = false;
  bool skipped = false;              // Not copied, since a later step has made it due for pruning.
  std::vector<std::string> removed;  // The expired steps that are gone now.
  std::vector<Moved> set_aside;      // The foreign files of removed steps.
  std::vector<std::string> missing;  // The needed steps that are not there.
  std::vector<Error> damage;         // What the copy found. Then nothing is removed.
  // The late metrics of the steps that have more than was known.
  std::map<std::string, LateMetrics> late_metrics;
  std::optional<Error> prune_error;
};

// What follows each step of a run: copy it to the mirror, look for late metrics, and prune. It does
// nothing if a job that it comes after has failed, and fails only if the copy does.
//
// A mirror may be behind, so with one the job goes by the pruning of the newest step. For each
// needed step that has no copy yet, the copy of an expired one stays in its place: the newest, and
// for a step that a ranking keeps, also the best.
class RetentionJob : public Job {
 public:
  explicit RetentionJob(RetentionRequest request);

  // Valid once the job is done.
  const RetentionResult& result() const { return result_; }

 private:
  enum class Phase { kBegin, kCopy, kEnd, kDone };

  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock);
  bool Finished() const override REQUIRES(engine_lock) { return phase_ == Phase::kDone; }
  Task CopyTask() REQUIRES(engine_lock);

  // The bodies of tasks. CopyFile runs beside itself, and each of the others alone.
  std::vector<std::string> BeginCopy();
  std::optional<Error> CopyFile(const std::string& name, MutableBytes buffer) const;
  void CommitCopy();
  void End(bool gives_up);

  bool CopyFromEarlierCopy(const std::string& name, MutableBytes buffer) const;
  std::shared_ptr<const Pruning> CurrentPruning() const;
  std::vector<StepOutline> RemovableSteps(const Pruning& pruning);
  bool HasNewMetrics(const std::string& step, const Pruning& pruning);
  void RemoveFrom(Run& run, StepOutline step);
  void Prune();
  std::string InMirror(const std::string& step) const;

  const std::shared_ptr<Run> run_;
  const std::shared_ptr<Run> mirror_;
  const std::string step_;
  const std::shared_ptr<const Pruning> pruning_;
  std::optional<StepCopy> copy_;
  std::string earlier_copy_;  // A step in the mirror whose data files need not be sent again.
  RetentionResult result_;

  Phase phase_ GUARDED_BY(engine_lock) = Phase::kBegin;
  std::vector<std::string> uncopied_ GUARDED_BY(engine_lock);
};

}  // namespace tensorkeep
