#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/array_index.h"
#include "storage/storage.h"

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

  bool by_orbax = false;
  std::string tree;       // The text of kTreeFile; or if Orbax wrote it, of kOrbaxTreeFile.
  std::string strings;    // If Orbax wrote it, the text of its file of strings.
  std::string step_text;  // The text of kOrbaxStepFile, or "" if that is damaged.
  ArrayIndex index;
  std::vector<DataFile> data_files;
  std::vector<Damage> damage;
  uint64_t stored_bytes = 0;
};

// Throws kNotFound if there is no checkpoint, and kCorrupt if its tree or its index is damaged.
OpenCheckpoint ReadCheckpoint(Storage& storage, const std::string& path);

}  // namespace tensorkeep
