#pragma once

#include "storage/source.h"

namespace tensorkeep {

// Web servers and model hubs, through the service of lib/storage/remote/service.ts. A path is
// remote://host/service/connection/name, and only that service knows what a connection leads to.
// Never destroyed.
Source& RemoteSource();

// How many calls on a storage should be under way at once, at least, to hide its round trips.
inline size_t MinParallelCalls(std::string_view storage) {
  return storage.starts_with("remote://") ? 16 : 0;
}

}  // namespace tensorkeep
