#include "storage/storage.h"

namespace tensorkeep {

Storage& StorageFor(const std::string& /*path*/) { return LocalStorage(); }

}  // namespace tensorkeep
