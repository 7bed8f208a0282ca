#pragma once

#include <utility>

#include "engine/job.h"

namespace tensorkeep {

// Runs one blocking function on an I/O thread; if `after` is given, once that job is done.
class CallJob : public Job {
 public:
  explicit CallJob(std::function<void()> call, std::shared_ptr<Job> after = nullptr)
      : call_(std::move(call)), after_(std::move(after)) {}

 private:
  std::optional<Task> Next(Lane lane, Resources& resources) override {
    if (lane != Lane::kIo || Finished()) return std::nullopt;
    if (after_ && std::ranges::find(resources.jobs, after_) != resources.jobs.end())
      return std::nullopt;
    return Task{.run = std::exchange(call_, nullptr)};
  }
  bool NeedsCallerMemory() const override { return false; }
  bool Finished() const override { return failed() || !call_; }
  void LetGo(Resources& /*resources*/) override {}

  std::function<void()> call_;
  const std::shared_ptr<Job> after_;
};

}  // namespace tensorkeep
