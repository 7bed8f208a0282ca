#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "codec/finite.h"
#include "storage/source.h"

namespace tensorkeep {

// A WatchedLeaf is one that holds NaN or infinity, or did when a step last had it. It has diverged
// if it holds a kind of number that is not usual for it, or has lost its last finite number. A mask
// is watched, and has not diverged.
struct WatchedLeaf {
  NumberKinds usual = kFiniteNumbers;  // 0 if the writer of its step did not record them.
  std::optional<uint64_t> last_good;   // The last step before it diverged.
  bool is_absent = false;              // Whether the step lacks it.
};

// The leaves by `<item>/<array>`.
using WatchedLeaves = std::map<std::string, WatchedLeaf>;

// What a step holds in one item.
struct ItemFindings {
  std::string name;
  std::map<std::string, NumberKinds> non_finite;  // By array.
  std::function<bool(const std::string& array)> has_array;
};

// The number with which the path of a step ends.
uint64_t StepNumberOf(std::string_view path);

// The watched leaves of a new step. `earlier_steps` are the paths of the steps before it, the
// newest first. `before` has the leaves of the newest, and is nothing if its writer did not look.
WatchedLeaves WatchLeaves(Source& source, std::span<const std::string> earlier_steps,
                          const std::optional<WatchedLeaves>& before,
                          std::span<const ItemFindings> items);

// The members "nonFinite" and "watched" of a step's notes.
std::string ToJsonMembers(const WatchedLeaves& leaves);

}  // namespace tensorkeep
