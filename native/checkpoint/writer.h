#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/array_type.h"
#include "checkpoint/seal.h"
#include "storage/storage.h"

namespace tensorkeep {

// A metadata file whose text the caller supplies.
struct Document {
  std::string name;
  std::string text;
  // Where the text has 19 digits to be replaced by the time of the commit, in nanoseconds.
  std::optional<size_t> timestamp_at;
};

struct NamedArray {
  std::string name;
  const ArrayType* type;
};

// Where an encoded chunk was written.
struct ChunkRecord {
  uint32_t array = 0;
  uint32_t file = 0;
  uint64_t chunk = 0;
  uint64_t offset = 0;
  uint32_t length = 0;
  uint32_t checksum = 0;
};

// Fills an empty directory with the files of a checkpoint. The constructor comes first and Seal
// last; the calls between may run concurrently, but not two on the same data file.
class CheckpointWriter {
 public:
  CheckpointWriter(Storage& storage, std::string directory, size_t data_files);

  // `bytes` is aligned for direct I/O. Returns the offset at which it was written.
  uint64_t Append(size_t file, Bytes bytes);
  void FinishDataFile(size_t file);

  void WriteDocument(const Document& document);
  void WriteIndex(std::span<const NamedArray> arrays, std::span<const ChunkRecord> chunks);

  // Leaves the whole directory durable, and returns the size of its files.
  uint64_t Seal();

 private:
  struct DataFile {
    std::string name;
    std::unique_ptr<File> file;
    uint64_t size = 0;
  };

  void WriteSealed(std::string_view name, std::string_view contents);
  void Record(SealedFile file);

  Storage& storage_;
  const std::string directory_;
  // Random, so that files from two checkpoints cannot be mistaken for each other.
  const std::string data_stem_;
  std::vector<DataFile> data_files_;
  std::mutex mutex_;
  std::vector<SealedFile> sealed_;  // Guarded by mutex_.
};

}  // namespace tensorkeep
