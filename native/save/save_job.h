#pragma once

#include "save/output_files.h"
#include "save/publisher.h"
#include "save/snapshot.h"
#include "scheduler/job.h"

namespace tensorkeep {

// The save pipeline. The snapshot of a batch is its encoding: one pass takes it from the caller's
// memory to staging, and from there it is written while other batches are being encoded.
//
// Where that would keep the caller waiting (see SnapshotChoice), or a device has the bytes, the
// batch is first copied to staging. Such copies are encoded into transfer memory once the last copy
// on the host's cores has ended. When staging is full, batches go straight to transfer memory, so a
// save never waits for room that only it could free. A batch in a device's spare memory goes that
// way too.
class SaveJob : public Job {
 public:
  SaveJob(Repository& repository, SaveRequest request, const Settings& settings);

  // Valid once the job is done.
  const SaveResult& result() const { return result_; }

 private:
  // What the I/O threads are doing.
  enum class Phase { kQueue, kOpen, kWrite, kClose, kCommit, kEnd };

  // A batch on its way, with the memory that it has been lent so far.
  struct InFlightBatch {
    ItemSave* item;
    const Batch* batch;
    MutableBytes staging;
    MutableBytes transfer;
    // A part of `staging` or `transfer`; empty if it is encoded where it is.
    MutableBytes snapshot;
    ItemSave::Encoded encoded;
    OutputFiles::Place place;

    // Where the encoded chunks are.
    MutableBytes output() const {
      return (transfer.empty() ? staging : transfer).first(encoded.size);
    }
  };

  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock);
  bool Finished() const override REQUIRES(engine_lock) {
    return phase_ == Phase::kEnd && stages_.empty();
  }
  bool NeedsCallerMemory() const override REQUIRES(engine_lock) { return !with_caller_.empty(); }
  Copies copies() const override REQUIRES(engine_lock);
  bool IsReadyToCommit() const override REQUIRES(engine_lock) {
    return phase_ == Phase::kClose && stages_.empty();
  }
  bool IsSyncing() const override REQUIRES(engine_lock) {
    return !stages_.empty() && !stages_.front().empty() && stages_.front().front().is_sync;
  }
  bool CanAbort() const override REQUIRES(engine_lock) { return phase_ < Phase::kCommit; }
  void ReturnResources() override REQUIRES(engine_lock);

  std::optional<Task> NextCopy() REQUIRES(engine_lock);
  std::optional<Task> NextPass() REQUIRES(engine_lock);
  Task CopyTask(const InFlightBatch& flight) REQUIRES(engine_lock);
  std::deque<InFlightBatch>* QueueToEncode() REQUIRES(engine_lock);
  std::optional<Task> NextEncode() REQUIRES(engine_lock);
  std::optional<Task> NextDrop() REQUIRES(engine_lock);
  std::optional<Task> NextIo() REQUIRES(engine_lock);
  bool TryNextPhase() REQUIRES(engine_lock);
  std::optional<Task> NextOfStage() REQUIRES(engine_lock);
  std::optional<Task> NextWrite() REQUIRES(engine_lock);
  std::optional<Task> NextCheck() REQUIRES(engine_lock);
  void FreeRemovedFiles() REQUIRES(engine_lock);
  void PrepareStaging() REQUIRES(engine_lock);
  void CountReleased(ItemSave& item) REQUIRES(engine_lock);
  void CountEncoded(InFlightBatch flight) REQUIRES(engine_lock);
  void CountWritten(InFlightBatch& flight) REQUIRES(engine_lock);

  // The publisher's tasks use these three without the lock, each in a phase in which the job leaves
  // that part alone.
  SaveRequest request_;  // Without its items.
  std::vector<std::unique_ptr<ItemSave>> items_;
  SaveResult result_;
  std::unique_ptr<Publisher> publisher_;
  const size_t threads_;
  const size_t most_writes_;  // The limit of writes in flight.
  const bool may_inherit_;    // Whether chunks may come from the step before, or from a base.

  Phase phase_ GUARDED_BY(engine_lock) = Phase::kQueue;
  Publisher::Stages stages_ GUARDED_BY(engine_lock);  // What is left of the phase.
  size_t running_of_stage_ GUARDED_BY(engine_lock) = 0;
  bool is_open_ GUARDED_BY(engine_lock) = false;  // Whether the items can take chunks.

  // A batch is in one of these queues, or in a task.
  std::deque<InFlightBatch> with_caller_ GUARDED_BY(engine_lock);
  std::deque<InFlightBatch> in_spare_ GUARDED_BY(engine_lock);
  std::deque<InFlightBatch> staged_ GUARDED_BY(engine_lock);
  // The batches that need no snapshot.
  std::deque<InFlightBatch> in_place_ GUARDED_BY(engine_lock);
  std::deque<InFlightBatch> unchecked_ GUARDED_BY(engine_lock);  // Encoded before it was open.
  std::deque<InFlightBatch> encoded_ GUARDED_BY(engine_lock);
  // The inherited chunks of each batch, which are read back beside the writes.
  std::deque<std::pair<ItemSave*, std::vector<ChunkPlace>>> inherited_ GUARDED_BY(engine_lock);
  size_t unwritten_ GUARDED_BY(engine_lock) = 0;  // Batches, and entries of `inherited_`.
  size_t writing_ GUARDED_BY(engine_lock) = 0;
  size_t copying_ GUARDED_BY(engine_lock) = 0;   // Copies on the host's cores, and not by DMA.
  size_t draining_ GUARDED_BY(engine_lock) = 0;  // Copies out of spare memory.
  bool out_of_staging_ GUARDED_BY(engine_lock) = false;
  bool has_lacked_staging_ GUARDED_BY(engine_lock) = false;
  std::optional<size_t> staging_before_ GUARDED_BY(engine_lock);  // The bytes that were touched.
  SnapshotChoice choice_ GUARDED_BY(engine_lock);
  OutputRooms rooms_ GUARDED_BY(engine_lock);
};

}  // namespace tensorkeep
