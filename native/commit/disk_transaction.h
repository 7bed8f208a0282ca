#pragma once

#include <optional>
#include <string>

#include "commit/disk_scratch.h"
#include "commit/transaction.h"

namespace tensorkeep {

// Builds the directory beside its path, and renames it or its one file.
class DiskTransaction : public Transaction {
 public:
  DiskTransaction(FileSystem& disk, std::string path, Options options);

  const std::string& Target() override;
  void Begin() override;
  const std::string& directory() const override { return directory_; }
  void Commit() override;
  void End() noexcept override;

 private:
  // Whether there is something to replace. Throws if the path may not be taken.
  bool CheckTarget() const;

  // False if someone else changed the target meanwhile.
  bool TryToPlace(const DiskScratch& scratch);
  bool TryToPlaceFile();
  void Undo(const DiskScratch& scratch);

  FileSystem& disk_;
  const std::string path_;
  const Options options_;
  std::string target_;
  std::string directory_;
  uint64_t directory_id_ = 0;
  std::optional<DiskScratch> scratch_;
  std::unique_ptr<FileLock> lock_;
  // Set while the disk may still take one of the scratch directories for the checkpoint.
  bool unsettled_ = false;
};

}  // namespace tensorkeep
