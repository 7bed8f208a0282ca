#pragma once

#include "base/mutex.h"
#include "run/run.h"

namespace tensorkeep {

// Sees to it that one save writes equal chunks once, and none that the previous step's files hold.
// Those files are hard-linked, so each checkpoint stays complete on its own. Reuse is thread-safe;
// the other calls come one at a time, in the order in which they are declared.
class Deduplicator {
 public:
  // Smaller chunks cost more to track than to write.
  static constexpr size_t kMinBytes = 1024;

  explicit Deduplicator(Source& source) : source_(source) {}

  // Links now, since that step may be pruned before this save ends. A file that cannot be
  // linked, has been written to, or is corrupt, is left out, and its chunks are written anew.
  void Inherit(Run& run, const std::string& item, CheckpointWriter& writer);

  // Whether the chunk of a record need not be written. If it must, others with its key will not be.
  bool Reuse(size_t record, const ChunkKey& key);

  // Once all chunks are written, gives the shared ones their places. A linked file stays only if at
  // least half of it is in use; from any other, the chunks are copied.
  void Settle(std::span<ChunkRecord> records, CheckpointWriter& writer);

  // Once the files are synced. `directory` is where they are going to be.
  std::shared_ptr<const DedupIndex> BuildIndex(std::span<const ChunkRecord> records,
                                               const CheckpointWriter& writer,
                                               std::string directory);

 private:
  void SettleInherited(std::span<ChunkRecord> records, CheckpointWriter& writer) REQUIRES(mutex_);

  Source& source_;
  Run* run_ = nullptr;
  std::shared_ptr<const DedupIndex> previous_;
  std::vector<std::optional<uint32_t>> linked_as_;  // For each file of `previous_`.

  Mutex mutex_;
  std::unordered_map<ChunkKey, size_t, ChunkKey::Hash> first_record_ GUARDED_BY(mutex_);
  std::vector<std::pair<size_t, size_t>> twins_
      GUARDED_BY(mutex_);  // A record, and the first with its key.
  std::map<uint32_t, std::vector<std::pair<ChunkPlace, size_t>>> inherited_
      GUARDED_BY(mutex_);  // By linked file.
};

}  // namespace tensorkeep
