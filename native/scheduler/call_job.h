#pragma once

#include <utility>

#include "scheduler/job.h"

namespace tensorkeep {

// Runs one blocking function on an I/O thread; if `after` is given, once that job is done.
class CallJob : public Job {
 public:
  explicit CallJob(std::function<void()> call, std::shared_ptr<Job> after = nullptr)
      : call_(Task{.run = std::move(call)}), after_(std::move(after)) {}

  // For a task that holds no thread, and so need not wait for its place among the jobs that do.
  explicit CallJob(Task task) : call_(std::move(task)), uses_files_(false) {}

 private:
  std::optional<Task> Next(Lane lane, Resources& resources) override {
    if (lane != Lane::kIo || Finished()) return std::nullopt;
    if (after_ && std::ranges::find(resources.jobs, after_) != resources.jobs.end())
      return std::nullopt;
    return std::exchange(call_, std::nullopt);
  }
  bool NeedsCallerMemory() const override { return false; }
  bool Finished() const override { return failed() || !call_; }
  bool UsesFiles() const override { return uses_files_; }
  void LetGo(Resources& /*resources*/) override {}

  std::optional<Task> call_;
  const std::shared_ptr<Job> after_;
  const bool uses_files_ = true;
};

}  // namespace tensorkeep
