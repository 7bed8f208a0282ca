#pragma once

#include <map>
#include <optional>
#include <string>

#include "codec/finite.h"
#include "storage/source.h"

namespace tensorkeep {

// The leaves of a step that hold NaN or infinity, as `<item>/<array>`. Each has the number of the
// last step in which it was finite, or nothing if it never was, as a mask never is.
using NonFiniteLeaves = std::map<std::string, std::optional<uint64_t>>;

using NonFiniteArrays = std::map<std::string, Finiteness>;

struct LatestStep {
  std::string path;
  std::optional<NonFiniteLeaves> non_finite;  // Nothing if its writer did not look.
};

// The number with which the path of a step ends.
uint64_t StepNumberOf(std::string_view path);

// Adds the `arrays` of an item, which are not finite, to the leaves of the step after `latest`.
void AddNonFinite(Source& source, const LatestStep& latest, const std::string& item,
                  const NonFiniteArrays& arrays, NonFiniteLeaves& leaves);

std::string ToJson(const NonFiniteLeaves& leaves);

}  // namespace tensorkeep
