#include "commit/transaction.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "commit/disk_transaction.h"
#include "commit/store_transaction.h"
#include "format/layout.h"

namespace tensorkeep {
namespace {

bool MarksCheckpoint(std::string_view name) {
  constexpr std::array kNames = {kSealFile,     kTreeFile,      kChecksumsFile,
                                 kManifestFile, kOrbaxTreeFile, kOrbaxStepFile};
  return std::ranges::find(kNames, name) != kNames.end();
}

}  // namespace

std::unique_ptr<Transaction> Transaction::For(Storage& storage, std::string path, Options options) {
  if (ObjectStore* const store = storage.objects())
    return std::make_unique<StoreTransaction>(*store, std::move(path), options);
  return std::make_unique<DiskTransaction>(storage, std::move(path), options);
}

bool MayBeLostWithCheckpoint(std::string_view name) {
  return MarksCheckpoint(name) || name == kDataDirectory || name == "_strings.json" ||
         name == "_sharding" || name == "array_metadatas" || name.starts_with("ocdbt.process_") ||
         name == ".DS_Store" || name == "Thumbs.db" || name.starts_with("._");
}

void CheckMayReplace(const std::string& path, const std::vector<std::string>& names,
                     bool overwrite) {
  if (std::ranges::count_if(names, MarksCheckpoint) < 2) {
    throw Taken(path,
                "is a directory that is not a checkpoint, so it is never replaced; "
                "choose a new or empty directory");
  }
  if (!overwrite)
    throw Taken(path, "already holds a checkpoint; pass { overwrite: true } to replace it");
  CheckNothingIsLost(path, names);
}

void CheckNothingIsLost(const std::string& path, const std::vector<std::string>& names) {
  const auto foreign = std::ranges::find_if_not(names, MayBeLostWithCheckpoint);
  if (foreign == names.end()) return;
  throw Taken(path, Concat("holds \"", *foreign, "\", which is not part of the checkpoint ",
                           "and would be lost with it; move that away first"));
}

}  // namespace tensorkeep
