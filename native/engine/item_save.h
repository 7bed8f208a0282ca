#pragma once

#include <deque>

#include "checkpoint/chunk_sharing.h"
#include "engine/snapshot.h"
#include "engine/write_slots.h"

namespace tensorkeep {

struct ItemRequest {
  std::string name;  // Its directory within the save's, or "" for that directory itself.
  std::shared_ptr<const SavePlan> plan;
  Snapshot::Sources sources;        // Valid and unchanged until the job has released them.
  std::vector<Document> documents;  // Besides the plan's.
};

// One tree on its way into one checkpoint directory: the bodies of a SaveJob's tasks. The job
// decides when each runs, and two that run at once touch different batches and files.
class ItemSave {
 public:
  // With `share`, equal chunks are written once.
  ItemSave(Storage& storage, ItemRequest request, WriteSlots write_slots, bool share);

  const SavePlan& plan() const { return *plan_; }

  // With a run, and if it shares, unchanged chunks are taken over from the item's last save.
  void Begin(const std::string& save_directory, Run* run);

  // `staged` is empty for a batch that is still in the caller's memory. Returns the padded size.
  size_t Encode(const Batch& batch, Bytes staged, MutableBytes out, int level);
  void Write(const Batch& batch, Bytes encoded, WriteSlots::Slot slot);

  // The index, the syncs and the documents, which can all go side by side.
  void QueueClosingWork(std::deque<std::function<void()>>& work);

  // Returns the size of its files.
  uint64_t Seal(const std::string& target, bool bequeath);
  uint64_t linked_bytes() const { return writer_->linked_bytes(); }
  void Committed(Run& run) { run.SetAncestor(name_, std::move(heir_)); }

  // The job's own bookkeeping, under the engine's lock.
  WriteSlots slots;
  // Dropped as soon as the last batch has left the caller, since it keeps device memory allocated.
  std::unique_ptr<Snapshot> snapshot;
  size_t batches_with_caller;

 private:
  Storage& storage_;
  const std::string name_;
  const std::shared_ptr<const SavePlan> plan_;
  const std::vector<Document> documents_;
  const uint32_t file_count_;
  const bool share_;
  std::unique_ptr<SealedDirectory> directory_;
  std::unique_ptr<CheckpointWriter> writer_;
  ChunkSharing sharing_;
  std::vector<ChunkRecord> records_;  // One per chunk.
  std::shared_ptr<const Ancestor> heir_;
};

}  // namespace tensorkeep
