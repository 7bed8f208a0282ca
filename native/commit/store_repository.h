#pragma once

#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// Shows a store as a file system whose paths are URLs. A directory exists while it has files, and
// there is no renaming or linking. RealPath leads to the files that the marker vouches for, like a
// symbolic link: see staging.h.
std::unique_ptr<Storage> NewObjectStorage(ObjectStore& store);

}  // namespace tensorkeep
