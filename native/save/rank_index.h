#pragma once

#include <map>

#include "format/writer.h"
#include "save/replica_check.h"

// What the processes of a cluster contribute to one checkpoint, and how that becomes one index.
namespace tensorkeep {

// One process's contribution.
struct RankIndex {
  // An encoded chunk that is zero outside this process's shards.
  struct Part {
    uint32_t array = 0;
    uint64_t chunk = 0;
    uint64_t elements = 0;  // Within them.
    std::string encoded;
  };

  std::vector<SealedFile> files;               // Without checksums.
  std::vector<ChunkRecord> records;            // Their places index `files`.
  std::vector<ChunkFingerprint> fingerprints;  // Their positions index `records`.
  std::vector<Part> parts;
  // For each array that every process has, a checksum of all of this one's values.
  std::vector<uint64_t> digests;
  std::vector<ReplicaDigest> replicas;
  // For each array of a step, the kinds of number that this process found.
  std::vector<uint8_t> kinds;
};

std::string RankIndexPath(const std::string& checkpoint_directory, size_t rank);

// A passing format, between processes of one release. Decoding throws kCorrupt.
std::string EncodeRankIndex(const RankIndex& index);
RankIndex DecodeRankIndex(Bytes bytes);

// Not thread-safe.
class RankIndexMerger {
 public:
  // `digests` are the primary's.
  RankIndexMerger(std::span<const NamedArray> arrays, std::vector<uint64_t> digests,
                  CheckpointWriter& writer);

  // Throws kMismatch if the process has other values where all should have the same.
  void Compare(size_t rank, std::span<const uint64_t> digests, const SavePlan& plan) const;

  // Takes over the files, and appends their records to `records`, as well as those of the chunks
  // that the parts complete. Those are written with `level`.
  void Add(const RankIndex& index, int level, std::vector<ChunkRecord>& records);

  // Throws unless `records` has every chunk exactly once.
  void CheckComplete(std::span<const ChunkRecord> records) const;

 private:
  struct Assembly {
    std::vector<uint8_t> bytes;
    uint64_t elements = 0;
  };

  const ArrayType& TypeOf(uint32_t array, uint64_t chunk) const;
  void AddPart(const RankIndex::Part& part, int level, std::vector<ChunkRecord>& records);

  const std::span<const NamedArray> arrays_;
  const std::vector<uint64_t> digests_;
  CheckpointWriter& writer_;
  std::map<std::pair<uint32_t, uint64_t>, Assembly> assemblies_;
};

// Where two lists of facts differ, in words. Each line has a path, a tab, and what is there.
std::string DescribeDifferences(std::string_view primary, std::string_view other,
                                size_t other_rank);

}  // namespace tensorkeep
