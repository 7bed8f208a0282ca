#pragma once

#include <utility>

#include "engine/job.h"

namespace tensorkeep {

// Runs one blocking function on an I/O thread.
class CallJob : public Job {
 public:
  explicit CallJob(std::function<void()> call) : call_(std::move(call)) {}

 private:
  std::optional<Task> Next(Lane lane, Resources& /*resources*/) override {
    if (lane != Lane::kIo || Finished()) return std::nullopt;
    return Task{.run = std::exchange(call_, nullptr)};
  }
  bool NeedsCallerMemory() const override { return false; }
  bool Finished() const override { return failed() || !call_; }
  void LetGo(Resources& /*resources*/) override {}

  std::function<void()> call_;
};

}  // namespace tensorkeep
