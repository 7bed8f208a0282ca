#pragma once

#include "save/publisher.h"

namespace tensorkeep {

// For a save with a `cluster`. The primary opens a directory and tells the others. Each writes its
// chunks to files of its own there, and leaves a RankIndex. The primary merges those, publishes,
// and tells the outcome. Only short messages go through the coordinator, which sets the deadlines.
std::unique_ptr<Publisher> NewClusterPublisher(const Publisher::Save& save,
                                               const ClusterRequest& cluster);

}  // namespace tensorkeep
