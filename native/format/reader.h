#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "format/array_index.h"
#include "format/file_set.h"
#include "storage/file_system.h"

namespace tensorkeep {

// Something wrong with a checkpoint that leaves the rest of it readable.
struct Damage {
  std::string file;  // Relative to the checkpoint.
  Error error;
  std::optional<uint32_t> array;  // The array whose values are lost, if any.
};

// A checkpoint whose metadata has been read and checked. Its data files are open, so it stays
// readable if it is replaced or removed. Immutable, and so thread-safe.
struct OpenCheckpoint {
  struct DataFile {
    std::string name;
    std::unique_ptr<File> file;  // Null if it is missing.
  };

  std::string tree;  // The text of kTreeFile, or "" for a step of a run, whose items have those.
  std::string step_text;  // The text of kOrbaxStepFile, or "" if that is damaged.
  ArrayIndex index;
  std::vector<DataFile> data_files;
  std::vector<Damage> damage;
  uint64_t stored_bytes = 0;

  // Set if another program wrote it. Then it has only an index besides, whose chunks lie in these.
  std::shared_ptr<FileSet> foreign_files;

  // Throws kCorrupt if the file is missing.
  size_t ReadData(uint32_t file, uint64_t offset, MutableBytes into) const;
  std::string NameOfData(uint32_t file) const;
};

// Throws kNotFound if there is no checkpoint of ours, and kCorrupt if its tree or its index is
// damaged.
OpenCheckpoint ReadCheckpoint(Storage& storage, const std::string& path);

}  // namespace tensorkeep
