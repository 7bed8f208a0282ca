#pragma once

#include "checkpoint/reader.h"

namespace tensorkeep {

// Opens a checkpoint that Orbax wrote in its default layout, OCDBT with Zarr v2. Only its index has
// checksums. The directory may be hostile.
OpenCheckpoint ReadOrbaxCheckpoint(Storage& storage, const std::string& directory);

}  // namespace tensorkeep
