#pragma once

#include <utility>

#include "scheduler/job.h"
#include "system/service.h"

namespace tensorkeep {

// One task on an I/O thread. If it blocks, say on what in `order.storage`.
class CallJob : public Job {
 public:
  explicit CallJob(Task task) : call_(std::move(task)) {}

 private:
  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock) {
    if (lane != Lane::kIo || Finished()) return std::nullopt;
    return std::exchange(call_, std::nullopt);
  }

  bool Finished() const override REQUIRES(engine_lock) { return failed() || !call_; }

  std::optional<Task> call_ GUARDED_BY(engine_lock);
};

// Asks a service, and holds no thread while it waits. The request is made when the task starts.
// `hear` gets the outcome on any thread, must not throw, and returns how the task ends.
inline Task ServiceTask(Service& service, std::function<ServiceRequest()> request,
                        std::function<std::optional<Error>(ServiceOutcome)> hear) {
  return {.start = [&service, request = std::move(request),
                    hear = std::move(hear)](const Fence& fence) {
    service.Send(request(),
                 [hear, fence](ServiceOutcome outcome) { fence(hear(std::move(outcome))); });
  }};
}

}  // namespace tensorkeep
