#pragma once

#include "commit/transaction.h"
#include "run/run.h"

namespace tensorkeep {

// A run that is saved in one place and copied to another. Paths of steps are those in the first.
struct Tiers {
  std::string Mirrored(const std::string& step) const;

  std::shared_ptr<Run> local;
  std::shared_ptr<Run> mirror;
};

// Copies one step, byte for byte, and commits the copy as a save would.
class StepCopy {
 public:
  StepCopy(const Tiers& tiers, std::string step);

  // Gives the names of the files to copy: none if an earlier try has succeeded after all.
  std::vector<std::string> Begin();

  // Thread-safe. `buffer` may be empty.
  void Copy(const std::string& name, MutableBytes buffer) const;
  void Commit();
  void End() noexcept { transaction_->End(); }

 private:
  void Collect(const std::string& directory, std::vector<std::string>& names);

  Run& mirror_;
  Storage& from_;
  const std::string step_;
  const std::string copy_;
  const std::unique_ptr<Transaction> transaction_;
  std::vector<std::string> directories_;  // Of the copy, once it has begun.
};

// Like TakeCare, for both tiers. Only what is in the mirror counts as there, or is removed.
RetentionResult TakeCare(const Tiers& tiers, const Aftercare& aftercare);

}  // namespace tensorkeep
