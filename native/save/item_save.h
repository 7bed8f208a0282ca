#pragma once

#include <atomic>
#include <deque>

#include "base/mutex.h"
#include "run/deduplicator.h"
#include "save/output_files.h"
#include "save/rank_index.h"
#include "save/replica_check.h"
#include "save/snapshot.h"

namespace tensorkeep {

struct ItemRequest {
  std::string name;  // The item's directory within the save's, or "" for that directory itself.
  std::shared_ptr<const SavePlan> plan;
  Snapshot::Sources sources;        // Valid and unchanged until the job has released them.
  std::vector<Document> documents;  // Besides the plan's.
  std::string base;                 // A checkpoint whose chunks need not be written again, or "".
  bool check_finite = false;
  // The seed of the key under which a step stores its fingerprints. With "", it stores none.
  std::string fingerprint_seed;
};

// One tree on its way into one checkpoint directory: the bodies of a SaveJob's tasks. The job
// decides when each runs, and two that run at once touch different batches and files.
class ItemSave {
 public:
  using Work = std::vector<std::function<void()>>;

  // With `deduplicate`, equal chunks are written once; and with a `run`, which must outlive this,
  // unchanged chunks are taken over from the item's last save.
  ItemSave(Repository& repository, ItemRequest request, OutputFiles output_files, Run* run,
           bool deduplicate);

  const std::string& name() const { return name_; }
  const SavePlan& plan() const { return *plan_; }

  // Names the step that this one may link files from. Comes before Begin.
  void SetSource(const BankedStep& source) { source_ = source; }

  // Throws if the base is missing, unless the run has a step to go on from.
  // With `syncs`, the files are durable only once those are drained.
  void Begin(const std::string& save_directory, PendingSyncs* syncs = nullptr);
  // What has to run after Begin. It may be asked for before Begin, and before SetSource.
  Work FingerprintStored();
  SealedDirectory& directory() { return *directory_; }
  const std::optional<Error>& base_error() const { return base_error_; }
  std::optional<Error> inherited_damage() { return deduplicator_.damage(); }

  // How its files are written. Known after Begin.
  const Sink::Traits& traits() const { return traits_; }

  struct Encoded {
    size_t size = 0;  // With padding.
    // The records and keys of the chunks that may yet turn out to be stored already.
    std::vector<std::pair<size_t, ChunkKey>> unchecked;
    std::vector<ChunkPlace> inherited;  // The chunks for CheckInherited.
  };

  // `staged` is empty for a batch that is still in the caller's memory. Without `knows_stored`, it
  // may run before Begin and FingerprintStored have ended, and DropStored has to follow them.
  Encoded Encode(const Batch& batch, Bytes staged, MutableBytes out, int level, bool knows_stored);
  void DropStored(const Batch& batch, Encoded& encoded, MutableBytes out);
  void Write(const Batch& batch, Bytes encoded, OutputFiles::Place place,
             const OutputFiles::File& file);

  // Reads chunks that the batch has inherited.
  void CheckInherited(std::span<const ChunkPlace> places, MutableBytes buffer) {
    deduplicator_.Check(places, *writer_, buffer);
  }

  // Takes the place of Encode for a batch that is only compared, which it reads where it lies.
  void Check(const Batch& batch);

  // Throws kMismatch if this process's replicas differ. Comes after the last batch.
  void CompareReplicas() { replicas_.Compare(replicas_.Digests()); }

  // All tasks of these two lists may run at the same time.
  Work FinishDataFiles();
  Work WriteMetadata();

  // Call these in a cluster, once all batches are written. Each other process leaves its RankIndex
  // in the directory after finishing its data files, and the primary takes those in before its
  // metadata.
  void LeaveRankIndex(const std::string& target);
  void MergeRankIndexes(int level);
  void Withdraw() noexcept;  // Removes what this process has written.

  // The arrays that are not finite, with `check_finite`. Valid for as long as this is.
  ItemFindings findings() const;

  // Returns the size of its files.
  uint64_t Seal() { return directory_->Seal(); }
  void BuildDedupIndex(const std::string& target);  // Call once the files are durable.
  uint64_t bytes_not_written() const { return writer_->bytes_not_written(); }
  uint64_t data_bytes() const;  // The size of the item's own data files.
  void Committed();             // Lets the run's next save of this item take over its chunks.

  // The job's own bookkeeping, under the engine's lock.
  OutputFiles outputs;
  // The job discards it as soon as the last batch has left the caller, since it keeps device memory
  // allocated.
  std::unique_ptr<Snapshot> snapshot;
  size_t batches_with_caller;

 private:
  // Adds the chunk to its array's digest, so call it once for each chunk.
  Bytes ReadAndDigest(const SavePlan::Chunk& chunk, Bytes staged, MutableBytes scratch);
  ChunkScan ScanOf(const SavePlan::Chunk& chunk, Bytes source, bool fingerprints,
                   std::vector<uint8_t>& room) const;
  bool MayReadBack();
  Deduplicator::IsOwn OwnChunks();
  void Settle();
  void InheritFromBase(bool may_be_missing);
  RankIndex TakeRankIndex(size_t rank) const;
  std::vector<uint64_t> Digests() const { return {digests_.begin(), digests_.end()}; }

  Repository& repository_;
  const std::string name_;
  const std::shared_ptr<const SavePlan> plan_;
  const std::vector<Document> documents_;
  const std::string base_;
  std::optional<Error> base_error_;
  const uint32_t file_count_;
  Run* const run_;
  const bool deduplicate_;
  std::optional<BankedStep> source_;
  Sink::Traits traits_;
  bool is_settled_ = false;
  std::unique_ptr<SealedDirectory> directory_;
  std::unique_ptr<CheckpointWriter> writer_;
  const bool stores_fingerprints_;
  const FingerprintKey key_;
  Deduplicator deduplicator_;
  ReplicaCheck replicas_;
  std::vector<ChunkRecord> records_;             // One per chunk that is written.
  std::vector<ChunkFingerprint> fingerprints_;   // The fingerprints to store. Known after Settle.
  std::vector<std::atomic<uint64_t>> digests_;   // One per array, in a cluster.
  std::vector<std::atomic<NumberKinds>> kinds_;  // One per array, with `check_finite`.
  Mutex parts_mutex_;
  std::vector<RankIndex::Part> parts_ GUARDED_BY(parts_mutex_);
  std::shared_ptr<const DedupIndex> dedup_index_;
};

}  // namespace tensorkeep
