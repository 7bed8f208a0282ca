#include "commit/repository.h"
#include "storage/files.h"
#include "storage/memory_source.h"
#include "storage/remote_source.h"
#include "storage/service_store.h"

namespace tensorkeep {
namespace {

struct Scheme {
  std::string prefix;
  Source* source;  // Never destroyed, since threads may use it while the process exits.
};

// lib/storage/location.ts and lib/plugins.ts make the paths of each.
std::vector<Scheme>* NewSchemes() {
  auto* const schemes =
      new std::vector<Scheme>{{"remote://", &RemoteSource()}, {"memory://", &MemorySource()}};
  for (const std::string_view name : kStoreSchemes)
    schemes->push_back({Concat(name, "://"), NewStoreRepository(StoreFor(name)).release()});
  return schemes;
}

}  // namespace

Source& SourceFor(std::string_view path) {
  static Source* const disk = NewDiskRepository(LocalFileSystem()).release();
  if (IsLocal(path)) return *disk;
  static const std::vector<Scheme>* const schemes = NewSchemes();
  for (const auto& [prefix, source] : *schemes) {
    if (path.starts_with(prefix)) return *source;
  }
  throw Error(Code::kUnsupported, Concat("no storage is known for ", path));
}

Repository& RepositoryFor(std::string_view path) {
  if (auto* const repository = dynamic_cast<Repository*>(&SourceFor(path))) return *repository;
  throw Error(Code::kUnsupported, Concat(path, " can only be read"));
}

}  // namespace tensorkeep
