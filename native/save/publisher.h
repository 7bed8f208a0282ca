#pragma once

#include <deque>

#include "commit/transaction.h"
#include "save/save_request.h"
#include "storage/files.h"

namespace tensorkeep {

// All of a save but its chunks: where they go, and how they become a checkpoint. The job asks for
// each part once, in this order, when the one before is done, and skips to End when a task fails.
class Publisher {
 public:
  // The tasks of a stage run side by side, and stages one after the other. None is empty.
  using Stage = std::deque<Task>;
  using Stages = std::deque<Stage>;

  // The job's, which outlives this.
  struct Save {
    Repository& repository;
    const SaveRequest& request;
    std::vector<std::unique_ptr<ItemSave>>& items;
    SaveResult& result;
  };

  virtual ~Publisher() = default;

  // The function for Order::find_target. None if another process commits.
  virtual std::function<std::string()> TargetFinder() { return nullptr; }

  // Leaves the items ready for their chunks.
  virtual Stages Open() = 0;

  // After the last chunk, all that can still be undone.
  virtual Stages Close() = 0;
  virtual Stages Commit() = 0;
  virtual Stages End(const std::optional<Error>& failure) = 0;

  // How many copies to run of a stage's only task, if that is marked as a sync.
  virtual size_t CountSyncs() { return 0; }

  // After End, the files that it has removed, whose room is free once they are closed.
  virtual Transaction::RemovedFiles TakeRemovedFiles() { return {}; }

  // A better account of the failure than the job's own, if End has learnt of one.
  virtual std::optional<Error> better_error() const { return std::nullopt; }

 protected:
  static Stage Do(std::function<void()> work) { return {Task{.run = std::move(work)}}; }
  static void Append(const ItemSave::Work& work, Stage& stage);

  // Adds the stage in which the items read back what they may inherit, if there is any.
  static void AppendFingerprinting(const Save& save, Stages& stages);
  void SetSource(const Save& save, BankedStep source);
  // Once a step is committed, the next goes on from it.
  void RecordCommit(const Save& save, std::optional<WatchedLeaves> watched) const;

  BankedStep source_;  // The step that a step may link files from, and the bank of both.
};

// A LocalPublisher serves a process that saves alone, and is the base of a cluster's primary.
class LocalPublisher : public Publisher {
 public:
  explicit LocalPublisher(const Save& save);

  std::function<std::string()> TargetFinder() override {
    return [this] { return FoldedPath(transaction_->Target()); };
  }
  Stages Open() override;
  Stages Close() override;
  Stages Commit() override;
  Stages End(const std::optional<Error>& failure) override;
  size_t CountSyncs() override { return syncs_.size(); }
  Transaction::RemovedFiles TakeRemovedFiles() override { return transaction_->TakeRemovedFiles(); }

 protected:
  const Save save_;
  const std::unique_ptr<Transaction> transaction_;

 private:
  void ConfirmLock() const;
  void WriteStepDocuments(SealedDirectory& step);
  void Seal();

  PendingSyncs syncs_;
  WatchedLeaves watched_;
};

// The publisher of a plan that only compares. It touches no file.
std::unique_ptr<Publisher> NewComparePublisher(const Publisher::Save& save);

// The publisher of a save with a `cluster`. The primary opens a directory and tells the others.
// Each writes its chunks to files of its own there, and leaves a RankIndex. The primary merges
// those, publishes, and tells the outcome. Only short messages go through the coordinator, which
// sets the deadlines.
std::unique_ptr<Publisher> NewClusterPublisher(const Publisher::Save& save,
                                               const ClusterRequest& cluster);

}  // namespace tensorkeep
