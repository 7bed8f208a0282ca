#pragma once

#include <optional>
#include <string>

#include "checkpoint/scratch.h"
#include "storage/storage.h"

namespace tensorkeep {

// Builds a directory beside a path and then puts it there in one step. Whenever power fails, the
// path leads to what it held before or to the whole new directory. Not thread-safe.
class Transaction {
 public:
  struct Options {
    bool overwrite = false;
    // The caller has locked the directory above and swept it, so that need not be listed, however
    // large it is.
    bool sole_writer = false;
  };

  static std::unique_ptr<Transaction> For(Storage& storage, std::string path, Options options);

  Transaction(Storage& storage, std::string path, Options options);

  // Creates directory(), and any parents that are missing. Throws kAlreadyExists at once if Commit
  // would.
  void Begin();

  // The path with symbolic links resolved. Valid after Begin.
  const std::string& target() const { return target_; }
  const std::string& directory() const { return directory_; }

  // Publishes directory(), whose contents must be durable, and makes that durable too. If this
  // throws, it has put back what was there, as far as the file system allowed.
  void Commit();

  // Removes whatever is left: the replaced checkpoint, or the one that was not committed. Call it
  // however far the others got. What it cannot remove, a later save sweeps up.
  void End() noexcept;

 private:
  void Resolve();

  // Whether there is a checkpoint to replace. Throws if the path may not be taken.
  bool CheckTarget() const;

  // False if someone else changed the target meanwhile.
  bool TryToPlace(const Scratch& scratch);
  void Undo(const Scratch& scratch);

  Storage& storage_;
  const std::string path_;
  const Options options_;
  std::string target_;
  std::string directory_;
  uint64_t directory_id_ = 0;
  std::optional<Scratch> scratch_;
  std::unique_ptr<FileLock> lock_;
  // Set while the disk may still take one of the scratch directories for the checkpoint.
  bool unsettled_ = false;
};

}  // namespace tensorkeep
