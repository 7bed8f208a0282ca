#include "commit/transaction.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "format/layout.h"

namespace tensorkeep {
namespace {

bool MarksCheckpoint(std::string_view name) {
  constexpr std::array kNames = {kSealFile,     kTreeFile,      kChecksumsFile,
                                 kManifestFile, kOrbaxTreeFile, kOrbaxStepFile};
  return std::ranges::find(kNames, name) != kNames.end();
}

// Whether the name was written by us, by Orbax, or by a file browser that looked in.
bool IsPartOfCheckpoint(std::string_view name) {
  return MarksCheckpoint(name) || name == kDataDirectory || name == "_strings.json" ||
         name == "_sharding" || name == "array_metadatas" || name.starts_with("ocdbt.process_") ||
         name == ".DS_Store" || name == "Thumbs.db" || name.starts_with("._");
}

void CheckMayReplaceCheckpoint(Source& /*source*/, const std::string& path,
                               const std::vector<std::string>& names, bool overwrite) {
  if (std::ranges::count_if(names, MarksCheckpoint) < 2) {
    throw Taken(path,
                "is a directory that is not a checkpoint, so it is never replaced; "
                "choose a new or empty directory");
  }
  if (!overwrite)
    throw Taken(path,
                "already holds a checkpoint; to replace it, pass { overwrite: true }, or pass "
                "--overwrite to the command");
  CheckNothingIsLost(CheckpointArtifact(), path, names);
}

}  // namespace

const Artifact& CheckpointArtifact() {
  static const auto* const artifact = new Artifact{CheckMayReplaceCheckpoint, IsPartOfCheckpoint};
  return *artifact;
}

void CheckNothingIsLost(const Artifact& artifact, const std::string& path,
                        const std::vector<std::string>& names) {
  const auto other = std::ranges::find_if_not(names, artifact.owns);
  if (other == names.end()) return;
  throw Taken(path, Concat("holds \"", *other, "\", which is not part of the checkpoint ",
                           "and would be lost with it; move that away first"));
}

}  // namespace tensorkeep
