#pragma once

#include "scheduler/job.h"
#include "system/service.h"

namespace tensorkeep {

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
