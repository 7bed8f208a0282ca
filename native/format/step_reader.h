#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "format/notices.h"

namespace tensorkeep {

// What can be learnt of a path that may be a step without reading any tensor. These are only facts:
// lib/run/classify.ts says what they mean.
struct StepFiles {
  enum class Kind { kAbsent, kDirectory, kFile, kBrokenLink };

  Kind kind = Kind::kAbsent;
  std::string head;                // The first bytes of a file.
  uint64_t size = 0;               // The size of a file.
  std::vector<std::string> names;  // Everything in a directory.
  // The names in each directory in it: in a large one, only the files that a checkpoint may have.
  std::map<std::string, std::vector<std::string>> inner_names;
  bool is_sealed = false;  // Whether tensorkeep has sealed it.

  // Empty if the file is absent.
  std::string step_text;
  std::string metrics_text;
  std::string notes_text;
  std::optional<Error> damage;  // Why those texts cannot be trusted.
  LateMetrics late_metrics;

  // The first file that is missing or cut short, among those that its own and its items' seals
  // list.
  std::optional<Error> loss;
};

// Follows symbolic links. A step that is removed meanwhile is absent, and never damaged.
StepFiles ReadStepFiles(Source& source, const std::string& path);

}  // namespace tensorkeep
