#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tensorkeep {

// What one save, or one removal, had lying about when a sweep came.
struct Leftover {
  enum class State {
    kDead,       // Removed, unless it was a dry run.
    kLive,       // Its lock is held.
    kUnknown,    // There are no locks here, or no permission.
    kDisplaced,  // It has the only checkpoint of its path.
  };

  std::vector<std::string> paths;
  State state = State::kUnknown;
  std::optional<uint64_t> bytes;  // On a store, without unfinished uploads.
};

}  // namespace tensorkeep
