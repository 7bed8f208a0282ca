#pragma once

#include "checkpoint/transaction.h"
#include "engine/engine.h"
#include "engine/item_save.h"

namespace tensorkeep {

struct SaveRequest {
  std::string path;
  bool overwrite = false;
  int level = 0;
  // One without a name, or for a step of a run, any number with names.
  std::vector<ItemRequest> items;
  // The saves of one run go to the disk one after the other, in the order of their calls.
  std::shared_ptr<Run> run;
  bool incremental = false;  // Without it, a step shares no chunks, not even within itself.
  std::vector<Document> step_documents;
  // A file takes one write at a time, since file systems serialise writes that extend it. So there
  // are as many files as writing threads, unless they would be smaller than this.
  size_t least_bytes_per_file = 16 * kMiB;
};

struct SaveResult {
  bool committed = false;
  uint64_t stored_bytes = 0;
  uint64_t written_bytes = 0;  // Without those that were linked.
  bool pinning_refused = false;
  // From the job's creation until it was first to use the disk, and until its last chunk was
  // written.
  Clock::duration until_begun{};
  Clock::duration until_written{};
};

// The save pipeline. Each batch is copied to staging, encoded, and written, with all three stages
// running at once on different batches. When staging is full, batches are encoded straight from
// the caller's memory instead (or, from a device, through the buffer that they are encoded into),
// so a save never waits for room that only it could free.
class SaveJob : public Job {
 public:
  SaveJob(Storage& storage, SaveRequest request, const Settings& settings);

  // Valid once the job is done.
  const SaveResult& result() const { return result_; }

 private:
  // What the I/O threads are to do next.
  enum class Phase { kBegin, kWrite, kSeal, kCommit, kEnd, kDone };

  // A batch on its way, with the memory that it has been lent so far.
  struct Parcel {
    ItemSave* item;
    const Batch* batch;
    MutableBytes staging;
    MutableBytes transfer;
    MutableBytes snapshot;  // In one of those two; empty if it is encoded where it is.
    size_t size = 0;        // Of the encoded chunks, with padding.
  };

  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return !waiting_.empty(); }
  bool Finished() const override { return phase_ == Phase::kDone; }
  bool CanAbort() const override { return phase_ < Phase::kEnd; }
  void LetGo(Resources& resources) override;

  std::optional<Task> NextCopy(Resources& resources);
  Task CopyTask(Parcel parcel);
  std::optional<Task> NextEncode(Resources& resources);
  std::optional<Task> NextIo(Resources& resources);
  std::optional<Task> NextWrite(Resources& resources);
  void CountLeftCaller(ItemSave& item);
  void CountWritten(Parcel& parcel, Resources& resources);
  bool FollowsSave(const Resources& resources,
                   const std::function<bool(const SaveJob&)>& test) const;

  // The bodies of tasks.
  void Begin();
  void Seal();
  void Commit();

  Storage& storage_;
  SaveRequest request_;  // Without its items.
  std::vector<std::unique_ptr<ItemSave>> items_;
  const std::unique_ptr<Transaction> transaction_;
  SaveResult result_;

  Phase phase_ = Phase::kBegin;
  std::string target_;  // Empty until it is known.
  std::deque<Parcel> waiting_;
  size_t copying_ = 0;  // On the host's cores. Copies by DMA overlap with encoding.
  std::deque<Parcel> staged_;
  std::deque<Parcel> encoded_;
  size_t unwritten_ = 0;
  std::deque<std::function<void()>> closing_;
};

}  // namespace tensorkeep
