#include "commit/transaction.h"

#include <algorithm>

#include "base/error.h"
#include "commit/foreign_files.h"
#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

bool IsPartOfCheckpoint(std::string_view name) {
  return IsCheckpointFileName(name) || IsCheckpointDirectoryName(name) || IsLitter(name);
}

Error WouldBeLost(const std::string& path, const std::string& name) {
  return Taken(path, Concat("holds \"", name, "\", which is not part of the checkpoint ",
                            "and would be lost with it; move that away first"));
}

void CheckMayReplaceCheckpoint(Source& source, const std::string& path,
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
  // A store replaces the files one by one, and a disk the directory with all that is below it.
  if (!StorageNameOf(path).empty()) return;
  for (const std::string& name : ListForeignFiles(source, {path})) {
    if (name.find('/') != std::string::npos) throw WouldBeLost(path, name);
  }
}

}  // namespace

const Artifact& CheckpointArtifact() {
  static const auto* const artifact = new Artifact{CheckMayReplaceCheckpoint, IsPartOfCheckpoint};
  return *artifact;
}

void CheckNothingIsLost(const Artifact& artifact, const std::string& path,
                        const std::vector<std::string>& names) {
  const auto other = std::ranges::find_if_not(names, artifact.owns);
  if (other != names.end()) throw WouldBeLost(path, *other);
}

}  // namespace tensorkeep
