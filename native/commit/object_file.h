#pragma once

#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// The least that S3 takes as a part.
inline constexpr size_t kPartBytes = 5 * kMiB;

// The size of all parts but the last of an object that has at most `most_bytes`. R2 demands that
// they have one size, and S3 takes 10,000 of them.
size_t PartBytesFor(uint64_t most_bytes);

// Null if there is no such object. A read fails once the object has been replaced or removed. With
// kCached, its start is fetched at once, which is all of most documents.
std::unique_ptr<File> OpenObject(ObjectStore& store, const std::string& url, Caching caching);

// A file that is written from start to end, one call at a time, and holds one part in memory. It
// appears with SyncAndClose. A data file then looks for its save's lock, unless `is_awaited` says
// that the save has yet to clean up.
std::unique_ptr<File> CreateObject(ObjectStore& store, const std::string& path,
                                   std::function<bool()> is_awaited = nullptr);

// Has the store copy an object to a path that CreateObject would take. False if `from` is gone.
bool CopyToObject(ObjectStore& store, const std::string& from, uint64_t size,
                  const std::string& path);

// Takes writes in any order into a file with no name in the local `directory`, and passes them to
// `file` from start to end when it is closed.
std::unique_ptr<File> SpoolInFrontOf(std::unique_ptr<File> file, const std::string& directory);

}  // namespace tensorkeep
