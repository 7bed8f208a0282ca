#pragma once

#include <map>
#include <string>
#include <vector>

#include "codec/cast.h"
#include "codec/finite.h"
#include "format/orbax_tree.h"
#include "format/writer.h"
#include "slicing/replicas.h"

namespace tensorkeep {

// A chunk that is cast needs room for one more copy of it.
inline constexpr size_t kMaxCastChunkBytes = kMaxChunkBytes / 2;

// What a process does with a chunk. Outside a cluster, it writes them all.
enum class ChunkRole : uint8_t {
  kWrite,
  kSendPart,  // The chunk crosses into another process's shard, so the primary puts it together.
  kCheck,     // The chunk is only read: another process writes it, or the plan only compares.
  kCompare,   // One slice of it, or a sample of that, in a replica that does not copy the slice.
};

// How a save gets at an array's bytes.
enum class Access : uint8_t {
  kCopy,     // By a snapshot, since the caller will change them.
  kInPlace,  // Where they are: they stay valid and unchanged until the save has ended.
  kLate,     // Likewise, but they arrive only when the save's gate opens.
};

// Chunks that travel together: one copy, one encoding task, one write.
struct Batch {
  size_t first = 0;  // The first of its chunks in the plan.
  size_t count = 0;
  ChunkRole role = ChunkRole::kWrite;
  bool on_devices = false;  // Whether devices have to copy it to the host.
  Access access = Access::kCopy;
  size_t array_bytes = 0;    // The caller's bytes in it.
  size_t staged_bytes = 0;   // Room for a snapshot of it.
  size_t encoded_bytes = 0;  // Room for it encoded.
  size_t scratch_bytes = 0;  // Room to assemble one chunk, if it is encoded with no snapshot.
};

// All about a save that follows from the structure of the tree, and so serves every save of that
// structure. Immutable.
class SavePlan {
 public:
  // How the arrays of one type lie in the caller's memory.
  struct Source {
    struct Conversion {
      Cast cast;
      ChunkGrid grid;  // The type's, with the elements as they are before the cast.
    };

    Access access = Access::kCopy;
    std::optional<Conversion> conversion;
    // How much of each slice is compared between replicas: its first bytes up to this many.
    size_t compared_bytes = 0;
    FiniteCheck finite;  // The check of the elements as they are stored.
  };

  struct Spec {
    // Array i has the name `names[i]` and the type `types[type_of[i]]`.
    std::vector<std::string> names;
    std::vector<uint32_t> type_of;
    std::vector<ArrayType> types;
    // The names after the arrays' own are aliases of these arrays.
    std::vector<uint32_t> alias_of;
    // The placements of the types whose arrays are on devices.
    std::map<uint32_t, Placement> placements;
    std::vector<Source> sources;  // One for each type, or none if there is nothing to say.
    ReplicaPolicy replicas;
    bool only_compares = false;  // Whether the replicas are compared, and nothing is written.
    // The processes that save together, which all plan alike, and this one.
    std::vector<size_t> ranks = {0};
    size_t rank = 0;
    std::vector<Document> documents;
    size_t threads = 1;
    std::shared_ptr<const OrbaxTree> tree;  // The tree that the names come from, if any.
  };

  struct Chunk {
    uint32_t array;
    uint32_t staged_at;  // Within its batch's snapshot.
    uint64_t index;
    uint32_t first_slice;
    uint32_t slice_count;  // 0 for a chunk of a host array.
    ChunkRole role = ChunkRole::kWrite;
  };

  explicit SavePlan(Spec spec);
  SavePlan(const SavePlan&) = delete;
  SavePlan& operator=(const SavePlan&) = delete;

  std::span<const NamedArray> arrays() const { return arrays_; }
  std::span<const Batch> batches() const { return batches_; }
  std::span<const Document> documents() const { return spec_.documents; }
  const OrbaxTree* tree() const { return spec_.tree.get(); }
  size_t bytes() const { return bytes_; }
  std::span<const size_t> ranks() const { return spec_.ranks; }
  size_t rank() const { return spec_.rank; }
  bool only_compares() const { return spec_.only_compares; }

  // What an error calls an array: its path in the tree, or its name if it is no tensor of one.
  std::string PathOf(uint32_t array) const;

  // The chunks that this process writes, which come before its others.
  size_t written_chunks() const { return written_chunks_; }
  size_t written_bytes() const { return written_bytes_; }
  size_t EncodedBound() const;  // The bound for all batches together.

  // The bytes to copy, by the numbers that the placements give the devices.
  const std::map<size_t, size_t>& bytes_by_device() const { return bytes_by_device_; }

  // Null for a host array.
  const Placement* PlacementOf(uint32_t array) const;

  // Whether each of several processes has the whole array.
  bool IsCommon(uint32_t array) const;

  const Source& SourceOf(uint32_t array) const { return spec_.sources[spec_.type_of[array]]; }
  const ChunkGrid& SourceGridOf(uint32_t array) const;
  const ArrayType& TypeOf(const Chunk& chunk) const { return *arrays_[chunk.array].type; }
  std::span<const Chunk> ChunksOf(const Batch& batch) const {
    return std::span(chunks_).subspan(batch.first, batch.count);
  }
  std::span<const Slice> SlicesOf(const Chunk& chunk) const {
    return std::span(slices_).subspan(chunk.first_slice, chunk.slice_count);
  }
  size_t BytesInSlices(const Chunk& chunk) const;

  // The part of one of a chunk's slices that is compared, if its shard has replicas to compare.
  std::optional<Region> ComparedOf(const Chunk& chunk, const Slice& slice) const;

  // What lies outside the array, or in another process, must be zero bytes. This makes it so after
  // a cast that does not keep zeros.
  void ClearGapsAfterCast(const Chunk& chunk, MutableBytes cast) const;

 private:
  void CutIntoChunks();
  std::vector<std::pair<Chunk, Slice>> Comparisons() const;
  void DealAmongRanks();
  void GroupIntoBatches();

  Spec spec_;
  std::vector<NamedArray> arrays_;
  std::vector<Chunk> chunks_;
  std::vector<Slice> slices_;
  std::vector<Batch> batches_;
  std::map<size_t, size_t> bytes_by_device_;
  size_t bytes_ = 0;
  size_t written_chunks_ = 0;
  size_t written_bytes_ = 0;
};

}  // namespace tensorkeep
