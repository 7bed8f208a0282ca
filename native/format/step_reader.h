#pragma once

#include <string>
#include <vector>

#include "storage/file_system.h"

namespace tensorkeep {

// What the directory of one step of a run says about itself.
struct StepFiles {
  bool is_step = false;  // False for what is gone, or is not a checkpoint of ours or Orbax's.
  std::string damage;    // Empty if the texts below can be trusted.
  std::string step_text;
  std::string metrics_text;
  std::vector<std::string> names;  // Everything in it.
};

StepFiles ReadStep(Storage& storage, const std::string& directory);

// A quick look, for a path that is known to have been a step's.
bool HoldsStep(Storage& storage, const std::string& path);

}  // namespace tensorkeep
