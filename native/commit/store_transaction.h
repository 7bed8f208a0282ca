#pragma once

#include "commit/store_upkeep.h"
#include "commit/transaction.h"
#include "storage/lease.h"

namespace tensorkeep {

// Commits by one conditional write of the marker, which names the save whose files count. Nothing
// that a marker may need is removed until a later marker is in its place.
class StoreTransaction : public Transaction {
 public:
  StoreTransaction(ObjectStore& store, std::string path, Options options);

  void Begin() override;
  const std::string& target() const override { return names_.target; }
  const std::string& directory() const override { return directory_; }
  void Commit() override;
  void End() noexcept override;

 private:
  // Looks at the target, and throws if it may not be taken.
  Survey Check() const;

  // False if someone else changed the target meanwhile.
  bool TryToCommit(const std::string& seal);
  bool WriteMarker(const std::string& seal, const Survey& survey);
  void RemoveReplaced();
  void Withdraw();

  ObjectStore& store_;
  const StoreScratch names_;
  const std::string directory_;
  const Options options_;
  std::unique_ptr<Lease> lease_;
  bool in_doubt_ = false;           // The marker has been sent, and may yet arrive.
  std::optional<Survey> replaced_;  // Once committed: the target just before that.
  bool placed_early_ = false;       // The fixed names had its files before the marker came.
  bool finished_ = false;
};

}  // namespace tensorkeep
