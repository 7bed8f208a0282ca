#pragma once

#include <string>
#include <vector>

#include "commit/disk_scratch.h"
#include "storage/file_system.h"

namespace tensorkeep {

// Builds a safetensors file, or a directory of shards, beside a path on a file system, and then
// puts it there in one step. It uses a save's hidden names, so the same sweep clears up after it.
// Not thread-safe.
class SafetensorsOutput {
 public:
  struct Options {
    bool overwrite = false;
    bool is_directory = false;
  };

  // Creates any parents that are missing. Throws kAlreadyExists at once if Commit would.
  SafetensorsOutput(Storage& storage, const std::string& path, Options options);
  SafetensorsOutput(const SafetensorsOutput&) = delete;
  SafetensorsOutput& operator=(const SafetensorsOutput&) = delete;
  ~SafetensorsOutput() { End(); }

  // A file that starts with `header`, for the caller to fill. Unless the output is a directory,
  // there is one, and its name does not matter.
  std::shared_ptr<File> AddFile(const std::string& name, Bytes header);

  // Makes the files durable, and publishes them durably.
  void Commit();

  // Removes what was replaced, or was not committed. What it cannot remove, a later sweep does.
  void End() noexcept;

 private:
  // Whether there is something to replace. Throws if the path may not be taken.
  bool CheckTarget() const;
  bool PlaceFile();
  bool PlaceDirectory();

  Storage& storage_;
  const Options options_;
  const std::string target_;
  DiskScratch scratch_;
  std::unique_ptr<FileLock> lock_;
  std::vector<std::shared_ptr<File>> files_;
  std::string last_path_;
  // Set while the disk may still take one of the scratch directories for the target.
  bool unsettled_ = false;
};

}  // namespace tensorkeep
