#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "storage/source.h"

namespace tensorkeep {

// What the directory of one step of a run says about itself.
struct StepFiles {
  bool is_step = false;  // False for what is gone, or is not a checkpoint of ours or Orbax's.
  std::optional<Error> damage;  // Why the texts below cannot be trusted.
  std::string step_text;
  std::string metrics_text;
  std::vector<std::string> names;  // Everything in it.
};

StepFiles ReadStepFiles(Source& source, const std::string& directory);

}  // namespace tensorkeep
