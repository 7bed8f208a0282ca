#pragma once

#include <deque>

#include "checkpoint/transaction.h"
#include "engine/engine.h"
#include "engine/snapshot.h"

namespace tensorkeep {

struct SaveRequest {
  std::string path;
  bool overwrite = false;
  int level = 0;
  std::shared_ptr<const SavePlan> plan;
  Snapshot::Sources sources;        // Valid and unchanged until the job has released them.
  std::vector<Document> documents;  // Besides the plan's.
  // A file takes one write at a time, since file systems serialise writes that extend it. So there
  // are as many files as writing threads, unless they would be smaller than this.
  size_t least_bytes_per_file = 16 * kMiB;
};

// The save pipeline. Each batch is copied to staging, encoded, and written, with all three stages
// running at once on different batches. When staging is full, batches are encoded straight from
// the caller's memory instead (or, from a device, through the buffer that they are encoded into),
// so a save never waits for room that only it could free.
class SaveJob : public Job {
 public:
  SaveJob(Storage& storage, SaveRequest request, const Settings& settings);

  // Valid once the job is done.
  uint64_t stored_bytes() const { return stored_bytes_; }
  bool pinning_refused() const { return pinning_refused_; }

 private:
  // What the I/O threads are to do next.
  enum class Phase { kBegin, kWrite, kSeal, kCommit, kEnd, kDone };

  // A batch on its way, with the memory that it has been lent so far.
  struct Parcel {
    const Batch* batch;
    MutableBytes staging;
    MutableBytes transfer;
    MutableBytes snapshot;  // In one of those two; empty if it is encoded where it is.
    size_t size = 0;        // Of the encoded chunks, with padding.
  };

  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return next_batch_ < batch_count_; }
  bool Finished() const override { return phase_ == Phase::kDone; }
  bool CanAbort() const override { return phase_ < Phase::kEnd; }
  void LetGo(Resources& resources) override;

  std::optional<Task> NextCopy(Resources& resources);
  Task CopyTask(Parcel parcel);
  std::optional<Task> NextEncode(Resources& resources);
  std::optional<Task> NextIo(Resources& resources);
  std::optional<Task> NextWrite(Resources& resources);
  void QueueClosingWork();
  void CountLeftCaller();
  bool MayCommit(const Resources& resources) const;

  // The bodies of tasks.
  size_t Encode(const Parcel& parcel);
  void Write(const Parcel& parcel, size_t file);

  Storage& storage_;
  SaveRequest request_;
  const size_t batch_count_;
  const size_t file_count_;
  // Dropped as soon as the last batch has left the caller, since it keeps device memory allocated.
  std::unique_ptr<Snapshot> snapshot_;
  Transaction transaction_;
  std::unique_ptr<CheckpointWriter> writer_;
  std::vector<ChunkRecord> records_;  // One per chunk; a task touches only its own batch's.
  uint64_t stored_bytes_ = 0;

  Phase phase_ = Phase::kBegin;
  std::string target_;  // Empty until it is known.
  size_t next_batch_ = 0;
  size_t copying_ = 0;
  size_t left_caller_ = 0;
  bool pinning_refused_ = false;
  std::deque<Parcel> staged_;
  std::deque<Parcel> encoded_;
  size_t written_ = 0;
  std::deque<size_t> idle_files_;
  std::deque<std::function<void()>> closing_;
};

}  // namespace tensorkeep
