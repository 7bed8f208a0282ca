#pragma once

#include <atomic>
#include <compare>
#include <map>

#include "format/array_index.h"
#include "format/sealed_directory.h"

namespace tensorkeep {

struct NamedArray {
  std::string name;
  const ArrayType* type;
  std::vector<std::string> aliases;  // Further names under which the index lists the same chunks.
};

// Where an encoded chunk is.
struct ChunkPlace {
  uint32_t file = 0;
  uint64_t offset = 0;
  uint32_t length = 0;
  uint32_t checksum = 0;

  auto operator<=>(const ChunkPlace&) const = default;
};

struct ChunkRecord {
  uint32_t array = 0;
  uint64_t chunk = 0;
  ChunkPlace place;
};

// Writes the data files and the index of a checkpoint. Data files are numbered: first those for new
// chunks, then copies_file(), then linked and adopted ones. Links are made before anything else;
// after that, calls may run concurrently, but on the same data file only those of Write.
class CheckpointWriter {
 public:
  // No data file gets more than `most_bytes`.
  CheckpointWriter(Sink& sink, SealedDirectory& directory, uint32_t new_files, uint64_t most_bytes);

  // Takes chunks of any size, where the others take only what is aligned for direct I/O.
  uint32_t copies_file() const { return copies_file_; }

  // `planned_size` is how far the file's next writes are known to reach, if they may overlap with
  // this one. `buffer` is for File::UseBuffer.
  void Write(uint32_t file, uint64_t offset, Bytes bytes, uint64_t planned_size = 0,
             MutableBytes buffer = {});
  // Returns the offset. Not beside another write to the file.
  uint64_t Append(uint32_t file, Bytes bytes);
  void FinishDataFile(uint32_t file);

  // Adds another checkpoint's data file by a hard link, if that can be made. On a store, SettleLink
  // has it copied instead, so it must stay until then.
  std::optional<uint32_t> Link(const std::string& from, const std::string& name, uint64_t size);
  void SettleLink(uint32_t file, bool keep);

  // Adds a durable data file that another process has written or linked here. Not beside any other
  // call.
  uint32_t Adopt(const SealedFile& file);

  // The data files by number, for another process to adopt. Those that were not used or not kept
  // have no size.
  std::vector<SealedFile> DataFiles() const;

  // Removes the files for new chunks, as far as that can be done.
  void RemoveDataFiles() noexcept;

  const std::string& NameOf(uint32_t file) const { return data_files_[file].name; }
  std::string PathOf(uint32_t file) const;  // Where it can be read now.
  uint64_t SizeOf(uint32_t file) const { return data_files_[file].size; }
  uint64_t bytes_not_written() const { return bytes_not_written_; }  // Linked or adopted.

  // If there are `fingerprints`, whose positions index `chunks`, they get a file of their own.
  void WriteIndex(std::span<const NamedArray> arrays, std::span<const ChunkRecord> chunks,
                  std::span<const ChunkFingerprint> fingerprints, uint64_t fingerprint_key);

 private:
  struct DataFile {
    std::string name;
    std::unique_ptr<File> file;
    uint64_t size = 0;
    bool inherited = false;
    std::string original;  // The source of a file that has yet to be copied.
    uint64_t reserved = 0;
  };

  Sink& sink_;
  SealedDirectory& directory_;
  // Random, so that files from two checkpoints cannot be mistaken for each other.
  const std::string data_stem_;
  const uint32_t copies_file_;
  const uint64_t most_bytes_;
  std::vector<DataFile> data_files_;
  std::vector<Mutex> writing_;  // Each guards the entry of one new file against other writes.
  std::map<std::string, uint32_t> inherited_numbers_;
  std::atomic<uint64_t> bytes_not_written_ = 0;
};

}  // namespace tensorkeep
