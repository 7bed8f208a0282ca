#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "storage/file_system.h"

namespace tensorkeep {

// Builds a directory and then puts it at a path in one step. Whenever power fails, the path leads
// to what it held before or to the whole new directory. Not thread-safe.
class Transaction {
 public:
  struct Options {
    bool overwrite = false;
    // The caller has locked the directory above and swept it, so that need not be listed, however
    // large it is.
    bool sole_writer = false;
  };

  static std::unique_ptr<Transaction> For(Storage& storage, std::string path, Options options);

  virtual ~Transaction() = default;

  // Creates directory(), and any parents that are missing. Throws kAlreadyExists at once if Commit
  // would.
  virtual void Begin() = 0;

  // The path with symbolic links resolved. Valid after Begin.
  virtual const std::string& target() const = 0;
  // Other processes may create files in it too.
  virtual const std::string& directory() const = 0;

  // Publishes directory(), whose contents must be durable and sealed, and makes that durable too.
  // If this throws, it has put back what was there, as far as the storage allowed.
  virtual void Commit() = 0;

  // Removes whatever is left: the replaced checkpoint, or the one that was not committed. Call it
  // however far the others got. What it cannot remove, a later save sweeps up.
  virtual void End() noexcept = 0;
};

inline Error Taken(const std::string& path, std::string_view why) {
  return {Code::kAlreadyExists, Concat(path, " ", why)};
}

// Whether a name in a checkpoint was written by us, by Orbax, or by a file browser that looked in.
bool MayBeLostWithCheckpoint(std::string_view name);

// These throw kAlreadyExists unless a directory that has `names` may be replaced: the first for any
// reason, the second only for a name that is no part of a checkpoint.
void CheckMayReplace(const std::string& path, const std::vector<std::string>& names,
                     bool overwrite);
void CheckNothingIsLost(const std::string& path, const std::vector<std::string>& names);

}  // namespace tensorkeep
