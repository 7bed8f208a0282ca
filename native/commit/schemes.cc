#include "storage/file_system.h"

#include "commit/store_repository.h"
#include "storage/s3_store.h"

namespace tensorkeep {

Storage& StorageFor(const std::string& path) {
  if (!path.starts_with(kS3Scheme)) return LocalStorage();
  static Storage* const s3 = NewObjectStorage(S3Store()).release();
  return *s3;
}

}  // namespace tensorkeep
