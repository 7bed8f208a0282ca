#pragma once

#include "run/run.h"
#include "scheduler/job.h"

namespace tensorkeep {

// Steps go by their paths in `run`, also where their copies are meant.
struct RetentionRequest {
  std::shared_ptr<Run> run;
  std::shared_ptr<Run> mirror;       // May be null.
  std::string step;                  // To copy to the mirror.
  std::vector<std::string> expired;  // Steps to remove,
  std::vector<std::string> needed;   // provided that these, which were counted on, all exist.
};

struct RetentionResult {
  bool mirrored = false;
  std::vector<std::string> removed;  // Of the expired: those that are gone now.
  std::vector<std::string> missing;  // Of the needed.
  std::vector<Error> damage;         // What the scrub found. Then nothing is removed.
  std::optional<Error> prune_error;
};

// What follows each step of a run: copy it to the mirror, scrub, and prune. With a mirror, only
// steps that have a copy count as there, or are removed. It does nothing if a job that it comes
// after has failed, and fails only if the copy does.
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

  // The bodies of tasks. Copy runs beside itself, and each of the others alone.
  std::vector<std::string> BeginCopy();
  void ListFiles(const std::string& directory, std::vector<std::string>& names);
  void Copy(const std::string& name, MutableBytes buffer) const;
  void CommitCopy();
  void Prune();
  std::string InMirror(const std::string& step) const;

  const RetentionRequest request_;
  std::unique_ptr<Transaction> transaction_;
  std::vector<std::string> directories_;  // Of the copy, once it has begun.
  RetentionResult result_;

  Phase phase_ GUARDED_BY(engine_lock) = Phase::kBegin;
  std::vector<std::string> uncopied_ GUARDED_BY(engine_lock);
};

}  // namespace tensorkeep
