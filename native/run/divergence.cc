#include "run/divergence.h"

#include <set>
#include <vector>

#include "format/reader.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// The arrays of an item of the step before. Nothing if it cannot be read.
std::optional<std::set<std::string>> ArraysIn(Source& source, const std::string& checkpoint) {
  std::set<std::string> names;
  try {
    for (StoredArray& array : ReadCheckpoint(source, checkpoint).index.arrays)
      names.insert(std::move(array.name));
  } catch (const Error& error) {
    const bool is_new_item =
        error.code() == Code::kNotFound && source.Stat(ParentOf(checkpoint)).exists();
    if (!is_new_item) return std::nullopt;
  }
  return names;
}

}  // namespace

uint64_t StepNumberOf(std::string_view path) {
  return ParseNumber(path.substr(path.find_last_not_of("0123456789") + 1)).value_or(0);
}

void AddNonFinite(Source& source, const LatestStep& latest, const std::string& item,
                  const NonFiniteArrays& arrays, NonFiniteLeaves& leaves) {
  std::vector<std::string> changed;
  for (const auto& [array, finiteness] : arrays) {
    const std::string leaf = Concat(item, "/", array);
    std::optional<uint64_t>& last_finite = leaves[leaf];
    if (latest.path.empty()) continue;
    if (!latest.non_finite) {
      // Nobody has looked at that step. Masks hold infinities, and not NaN.
      if (finiteness == Finiteness::kNan) last_finite = StepNumberOf(latest.path);
    } else if (const auto known = latest.non_finite->find(leaf);
               known != latest.non_finite->end()) {
      last_finite = known->second;
    } else {
      changed.push_back(array);
    }
  }
  if (changed.empty()) return;
  // A leaf that is new has never been finite. In doubt, the step before is kept.
  const auto earlier = ArraysIn(source, item.empty() ? latest.path : JoinPath(latest.path, item));
  for (const std::string& array : changed) {
    if (!earlier || earlier->contains(array))
      leaves[Concat(item, "/", array)] = StepNumberOf(latest.path);
  }
}

std::string ToJson(const NonFiniteLeaves& leaves) {
  std::string text = "{";
  for (const auto& [leaf, last_finite] : leaves) {
    text += text.size() > 1 ? ",\"" : "\"";
    // The names of arrays have no control characters.
    for (const char character : leaf) {
      if (character == '"' || character == '\\') text += '\\';
      text += character;
    }
    text += Concat("\":", last_finite ? Concat(*last_finite) : "null");
  }
  return text + "}";
}

}  // namespace tensorkeep
