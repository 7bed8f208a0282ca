#include "run/divergence.h"

#include <algorithm>
#include <set>
#include <vector>

#include "format/json.h"
#include "format/reader.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

bool IsWorse(NumberKinds now, NumberKinds usual) {
  return (now & ~usual & ~kFiniteNumbers) != 0 || (usual & ~now & kFiniteNumbers) != 0;
}

// Finds the newest earlier step that has an array of one item. It reads each step at most once.
class ArraySearch {
 public:
  ArraySearch(Source& source, std::span<const std::string> steps, const std::string& item)
      : source_(source), steps_(steps), item_(item) {}

  std::optional<uint64_t> NewestStepWith(const std::string& array) {
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (i == arrays_.size()) arrays_.push_back(ArraysIn(steps_[i]));
      // A step that cannot be read may have it.
      const auto& arrays = arrays_[i];
      if (!arrays || arrays->Find(array)) return StepNumberOf(steps_[i]);
    }
    return std::nullopt;
  }

 private:
  std::optional<Numbering> ArraysIn(const std::string& step) {
    try {
      return ReadCheckpoint(source_, JoinNonEmpty(step, item_)).index.names;
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound || !source_.Stat(step).exists()) return std::nullopt;
    }
    return Numbering();
  }

  Source& source_;
  const std::span<const std::string> steps_;
  const std::string& item_;
  std::vector<std::optional<Numbering>> arrays_;
};

std::string Quoted(std::string_view name) {
  std::string text = "\"";
  AppendEscaped(text, name);  // The names of arrays have no control characters.
  return text + "\"";
}

}  // namespace

uint64_t StepNumberOf(std::string_view path) {
  return ParseNumber(path.substr(path.find_last_not_of("0123456789") + 1)).value_or(0);
}

WatchedLeaves WatchLeaves(Source& source, std::span<const std::string> earlier_steps,
                          const std::optional<WatchedLeaves>& before,
                          std::span<const ItemFindings> items) {
  WatchedLeaves leaves;
  const WatchedLeaves none;
  const WatchedLeaves& known = before ? *before : none;
  for (const ItemFindings& item : items) {
    ArraySearch search(source, earlier_steps, item.name);
    for (const auto& [array, now] : item.non_finite) {
      const std::string name = Concat(item.name, "/", array);
      WatchedLeaf& leaf = leaves[name] = {now};
      if (earlier_steps.empty()) continue;
      const uint64_t previous = StepNumberOf(earlier_steps[0]);
      if (const auto was = known.find(name); was != known.end()) {
        const auto& [usual, last_good, is_absent] = was->second;
        if (usual == 0 || !IsWorse(now, usual)) continue;
        leaf = {usual, last_good};
        if (!last_good)
          leaf.last_good = is_absent ? search.NewestStepWith(array).value_or(previous) : previous;
        continue;
      }
      // An array that no earlier step is known to have had finite may be a mask. Masks hold no NaN.
      std::optional<uint64_t> last_good = before ? search.NewestStepWith(array) : std::nullopt;
      if (!last_good && (now & kNans) != 0) last_good = previous;
      if (last_good) leaf = {kFiniteNumbers, last_good};
    }
  }
  for (const auto& [name, leaf] : known) {
    if (leaves.contains(name)) continue;
    const size_t slash = name.find('/');
    const auto item = std::ranges::find(items, name.substr(0, slash), &ItemFindings::name);
    // A mask that has left its tree is forgotten, or trees that keep changing would pile them up.
    if (item == items.end() || (leaf.last_good && !item->has_array(name.substr(slash + 1))))
      leaves[name] = {leaf.usual, leaf.last_good, true};
  }
  return leaves;
}

std::string ToJsonMembers(const WatchedLeaves& leaves) {
  std::string present;
  std::string all;
  for (const auto& [name, leaf] : leaves) {
    const std::string step = leaf.last_good ? Concat(*leaf.last_good) : "null";
    if (!leaf.is_absent) present += Concat(present.empty() ? "" : ",", Quoted(name), ":", step);
    all += Concat(all.empty() ? "" : ",", Quoted(name), ":[", size_t{leaf.usual}, ",", step, "]");
  }
  return Concat("\"nonFinite\":{", present, "}", all.empty() ? "" : ",\"watched\":{" + all + "}");
}

}  // namespace tensorkeep
