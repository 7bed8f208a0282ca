#pragma once

#include <optional>
#include <string>

#include "commit/disk_scratch.h"
#include "commit/transaction.h"

namespace tensorkeep {

// Builds the directory beside its path, and renames it.
class DiskTransaction : public Transaction {
 public:
  DiskTransaction(Storage& storage, std::string path, Options options);

  void Begin() override;
  const std::string& target() const override { return target_; }
  const std::string& directory() const override { return directory_; }
  void Commit() override;
  void End() noexcept override;

 private:
  void Resolve();

  // Whether there is a checkpoint to replace. Throws if the path may not be taken.
  bool CheckTarget() const;

  // False if someone else changed the target meanwhile.
  bool TryToPlace(const DiskScratch& scratch);
  void Undo(const DiskScratch& scratch);

  Storage& storage_;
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
