#pragma once

#include "engine/publisher.h"

namespace tensorkeep {

// For a save with a `team`. The primary opens a directory and tells the others. Each writes its
// chunks to files of its own there, and leaves a Share. The primary merges those, publishes, and
// tells the outcome. Only short messages go through the coordinator, which sets the deadlines.
std::unique_ptr<Publisher> NewTeamPublisher(const Publisher::Save& save, const TeamRequest& team);

}  // namespace tensorkeep
