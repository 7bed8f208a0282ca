#pragma once

#include <map>

#include "commit/repository.h"
#include "run/checked_file.h"

namespace tensorkeep {

// Copies a step to another path, on any storage, and commits it there in one go. The copy is no
// more readable than the step is within its run. CopyFile may run beside itself; call the other
// methods one at a time, in the order in which they are declared.
class StepCopy {
 public:
  struct Place {
    Repository& repository;
    std::string path;
    std::function<void()> fence;  // As in Transaction::Options.
  };

  // The caller has locked the run that `to` lies in.
  StepCopy(Place from, Place to) : from_(std::move(from)), to_(std::move(to)) {}

  // Checks the metadata of a step of ours, and has CopyFile check each chunk as it passes. Both
  // then throw kCorrupt at any damage.
  void ExpectChecksums(const StepFiles& step);

  // Returns the names of the files to copy.
  std::vector<std::string> Begin();

  // `buffer` is for File::UseBuffer. The second form takes the contents from a file elsewhere,
  // after the first has failed.
  void CopyFile(const std::string& name, MutableBytes buffer) const;
  void CopyFileFrom(Source& source, const std::string& path, const std::string& name,
                    MutableBytes buffer) const;

  // In place of CopyFile, links a data file that an earlier step there has too, and checks it; or
  // has a store copy it. False if that cannot be done, or the file is missing or damaged.
  bool InheritFile(const std::string& earlier_step, const std::string& name) const;

  // Only such files, which are data files, have names that stand for their contents.
  bool HasChecksums(const std::string& name) const { return ranges_.contains(name); }

  void Commit();
  void End() noexcept;  // Call it however far the others got.

 private:
  void ExpectChecksumsOf(const std::string& directory);
  void ListFiles(const std::string& directory, std::vector<std::string>& names);
  void Copy(Source& source, const std::string& path, const std::string& name,
            MutableBytes buffer) const;

  const Place from_;
  const Place to_;
  bool is_file_ = false;
  std::map<std::string, CheckedFile::Ranges> ranges_;  // By data file.
  std::unique_ptr<Transaction> transaction_;
  std::vector<std::string> directories_;  // The copy's directories.
};

}  // namespace tensorkeep
