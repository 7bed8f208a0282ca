#pragma once

#include "commit/repository.h"

// The index of a run on a store has what ReadStep found in each step, with a fingerprint of the
// names, sizes and ETags of the step's objects. An entry counts only while a listing gives the same
// fingerprint. So the index is a cache: one that is stale, damaged or missing costs only requests.
namespace tensorkeep {

inline constexpr std::string_view kStepIndexFile = ".tensorkeep-index";

// Fewer steps are read one by one, and get no index.
inline constexpr size_t kLeastIndexedSteps = 8;

// The objects below a run of about so many steps. A run may hold any number of other objects, so
// the listing ends where reading each step would be quicker. Each prefix in it is listed whole.
std::vector<ObjectInfo> ListForIndex(ObjectStore& store, const std::string& directory,
                                     size_t steps);

// Repository::ReadSteps. Only the steps that the index does not vouch for take requests.
std::vector<StepFiles> ReadIndexedSteps(Repository& repository, ObjectStore& store,
                                        const std::string& directory,
                                        std::span<const std::string> paths);

// Reads the steps that the index lacks, and writes it if it has changed. `objects` is a listing of
// the run. It needs no lock.
void UpdateStepIndex(Repository& repository, ObjectStore& store, const std::string& directory,
                     std::span<const ObjectInfo> objects);

}  // namespace tensorkeep
