#pragma once

#include "base/mutex.h"
#include "format/reader.h"
#include "run/run.h"

namespace tensorkeep {

// A Deduplicator sees to it that one save writes equal chunks once, and none that the files of an
// earlier step or of a base checkpoint hold. Those files are hard-linked, so each checkpoint stays
// complete on its own, and they are linked at the start, since their checkpoint may be pruned
// before this save ends. A store copies them instead, at the end.
//
// Chunks are known by the fingerprints of their elements, since equal elements are not always
// encoded to equal bytes. Those of a step that this process wrote are at hand, and a step in a
// store has its own. Any other checkpoint is read back and decoded, which also finds damage: all of
// its arrays whose shape, dtype and codec occur in this save.
//
// On a disk, each chunk that stays in a linked file has been read and checked by this save. A file
// that may hold an array which this save lacks does not stay linked.
//
// FingerprintStored may run beside itself, and the four calls after it beside each other. The
// other calls come one at a time, in the order in which they are declared.
class Deduplicator {
 public:
  // Smaller chunks cost more to track than to write.
  static constexpr size_t kMinBytes = 1024;

  // `arrays` are those of the save. They and the key outlive this.
  Deduplicator(Source& source, std::span<const NamedArray> arrays, const FingerprintKey& key)
      : source_(source), arrays_(arrays), key_(key) {}

  // Whether this process writes a chunk, by its array's name and its coordinates.
  using IsOwn = std::function<bool(std::string_view array, std::string_view coordinates)>;

  // Whether InheritFromRun is going to read `source` back.
  bool ReadsBack(Run& run, const BankedStep& source, const std::string& item);

  // A file that cannot be linked, has been written to, or is corrupt, is left out, and its chunks
  // are written anew. With `is_own`, the chunks of other processes are not read back.
  void InheritFromRun(Run& run, const BankedStep& source, const std::string& item,
                      CheckpointWriter& writer, const IsOwn& is_own);

  // `base` is a checkpoint or a step. Throws if its files cannot be used.
  void InheritFromBase(const std::string& base, CheckpointWriter& writer);

  // Reads one of several equal parts of the chunks whose fingerprints are not at hand. A damaged
  // chunk is left out, and so is written anew.
  void FingerprintStored(size_t part, size_t parts, const CheckpointWriter& writer);

  // False if no chunk with this prefix is known, or has been asked about. Such a chunk is new, so
  // it can be fingerprinted while it is encoded.
  bool MayKnow(uint64_t prefix);

  // Whether Reuse would be true.
  bool Knows(const ChunkKey& key);

  // Whether the chunk of a record need not be written. If it must, others with its key will not be.
  // The place of a chunk that has yet to be checked is added to `to_check`.
  bool Reuse(size_t record, const ChunkKey& key, std::vector<ChunkPlace>& to_check);

  // Reads chunks from the disk. `buffer` is aligned for direct I/O.
  void Check(std::span<const ChunkPlace> places, const CheckpointWriter& writer,
             MutableBytes buffer);

  // Once all chunks are written, gives the reused ones their places. A linked file stays only if
  // it is sound and enough of it is in use; from any other, the chunks are copied. A damaged chunk
  // is taken from the run's other bank, and this throws kCorrupt if that has no sound copy.
  void Settle(std::span<ChunkRecord> records, CheckpointWriter& writer);

  // The fingerprints of the records that Reuse was asked about.
  std::vector<ChunkFingerprint> Fingerprints();

  // Damage that the save has got round.
  std::optional<Error> damage();

  // Call once the files are synced. `directory` is where they are going to be, within `step`.
  std::shared_ptr<const DedupIndex> BuildIndex(std::span<const ChunkRecord> records,
                                               const CheckpointWriter& writer,
                                               const std::string& step, std::string directory);

 private:
  struct LinkedFile {
    uint32_t number;  // The writer's number for the file.
    bool lasts;       // The file's checkpoint stays, so unused chunks take no room of their own.
  };

  struct InheritedChunk {
    ChunkPlace place;
    size_t record;
    ChunkKey key;
  };

  enum class Origin { kStep, kBase };

  const std::vector<size_t>& NameHashes();
  std::shared_ptr<const DedupIndex> UsableIndex(Run& run, const BankedStep& source,
                                                const std::string& item);
  std::set<uint32_t> FilesWithLackedArrays(const OpenCheckpoint& checkpoint, Origin origin);

  std::optional<uint32_t> Link(const std::string& path, const std::string& name, bool lasts,
                               CheckpointWriter& writer,
                               std::optional<uint64_t> size = std::nullopt);
  // Returns false if there are data files, and none can be linked.
  bool InheritStored(const OpenCheckpoint& checkpoint, Origin origin, CheckpointWriter& writer,
                     const IsOwn& is_own = nullptr);
  void AddStored(const ChunkKey& key, const ChunkPlace& place);
  std::optional<ChunkPlace> InheritedPlace(const ChunkKey& key) const REQUIRES(mutex_);
  void SettleInherited(std::span<ChunkRecord> records, CheckpointWriter& writer) REQUIRES(mutex_);
  void CopyChunks(std::span<const InheritedChunk* const> chunks, std::span<ChunkRecord> records,
                  CheckpointWriter& writer);
  Bytes FetchSound(const InheritedChunk& chunk, const CheckpointWriter& writer,
                   ChunkFetcher& fetcher);
  void NoteDamage(const std::string& file);
  [[noreturn]] void ThrowUnreadable(const Error& error, const std::string& file);

  Source& source_;
  const std::span<const NamedArray> arrays_;
  const FingerprintKey& key_;
  std::vector<size_t> name_hashes_;
  Run* run_ = nullptr;
  bool steps_last_ = false;  // Whether no step of the run is going to be pruned.
  std::string base_;
  std::map<std::string, LinkedFile> linked_;  // By name.
  std::shared_ptr<const DedupIndex> previous_;
  std::shared_ptr<const DedupIndex> other_bank_;
  std::vector<std::optional<uint32_t>> linked_as_;               // For each file of `previous_`.
  std::vector<std::pair<ChunkPlace, const ArrayType*>> unread_;  // In order, and each once.
  // The chunks of arrays whose names this save lacks, by file and offset. Each has to be reused.
  std::set<std::pair<uint32_t, uint64_t>> unnamed_chunks_;

  Mutex mutex_;
  std::unordered_map<ChunkKey, ChunkPlace, ChunkKey::Hash> stored_ GUARDED_BY(mutex_);
  std::unordered_map<ChunkKey, size_t, ChunkKey::Hash> first_record_ GUARDED_BY(mutex_);
  // The prefixes of stored chunks, and of new ones.
  std::unordered_set<uint64_t> prefixes_ GUARDED_BY(mutex_);
  // The further records with a key, each with that key in `first_record_`.
  std::vector<std::pair<size_t, const ChunkKey*>> twins_ GUARDED_BY(mutex_);
  std::map<uint32_t, std::vector<InheritedChunk>> inherited_ GUARDED_BY(mutex_);  // By linked file.
  std::set<uint32_t> to_unlink_ GUARDED_BY(mutex_);  // Files whose chunks have to be copied.

  Mutex damage_mutex_;  // Taken after `mutex_`.
  std::optional<Error> damage_ GUARDED_BY(damage_mutex_);
};

}  // namespace tensorkeep
