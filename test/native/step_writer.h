#pragma once

#include <map>

#include "base/error.h"
#include "commit/repository.h"
#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {

// The writer of a run, reduced to its lock and its transactions.
class StepWriter {
 public:
  static constexpr int kAbsent = 0;
  static constexpr int kDamaged = -1;

  StepWriter(Repository& repository, const std::string& run)
      : repository_(repository), lock_(repository.LockRun(JoinPath(run, ".tensorkeep-writer"))) {
    if (!lock_) throw Error(Code::kAlreadyExists, "the run has a writer");
  }

  FileLock& lock() { return *lock_; }

  // Each version has a data file of its own, and one that all have inherited.
  static std::map<std::string, std::string> FilesOf(int version) {
    return {{std::string(kOrbaxStepFile), Concat(version)},
            {std::string(kStepNotesFile), "{}"},
            {"item/_METADATA", Concat(version)},
            {"item/d/0123456789abcdef.0", "inherited"},
            {Concat("item/d/fedcba987654321", version, ".0"), "own"}};
  }

  // If set to the repository's store, a save stages each file as it is written, and has no draft.
  ObjectStore* stages_on = nullptr;

  // Returns the code of the failure, if any.
  std::optional<Code> Save(const std::string& path, int version);

  // The version of the step at a path as ReadStep finds it, or one of the constants.
  static int Find(Repository& repository, const std::string& path);

  // Whether all the files of a version are there.
  static bool IsWhole(Repository& repository, const std::string& path, int version);

 private:
  Repository& repository_;
  const std::unique_ptr<FileLock> lock_;
};

}  // namespace tensorkeep
