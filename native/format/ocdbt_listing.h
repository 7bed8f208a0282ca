#pragma once

#include "format/file_set.h"

namespace tensorkeep {

// Every key of an OCDBT store, with the place of its value.
struct OcdbtListing {
  struct DataFile {
    std::string name;
    FileSet::Found found;
  };
  struct Value {
    // An index into `files`. The file may be too short to hold the value, or absent.
    uint32_t file;
    uint64_t offset;
    uint64_t length;
  };

  std::string keys;  // Each ends with a NUL.
  std::vector<Value> values;
  // The first stands for the values that are inline in the index, and is on no disk.
  std::vector<DataFile> files;
};

// Reads the store whose manifest lies in the directory of `files`, and adds its files to those.
// The input may be hostile: this throws kCorrupt, kUnsupported or kLimit.
OcdbtListing ListOcdbt(FileSet& files);

}  // namespace tensorkeep
