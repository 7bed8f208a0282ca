#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/writer.h"
#include "slicing/replicas.h"

namespace tensorkeep {

// Chunks that travel together: one copy, one encoding task, one write.
struct Batch {
  size_t first = 0;  // Of the plan's chunks.
  size_t count = 0;
  bool on_devices = false;
  size_t array_bytes = 0;    // The caller's bytes in it.
  size_t staged_bytes = 0;   // Room for a snapshot of it.
  size_t encoded_bytes = 0;  // Room for it encoded.
  size_t scratch_bytes = 0;  // Room to assemble one chunk, if it is encoded with no snapshot.
};

// All about a save that follows from the structure of the tree, and so serves every save of that
// structure. Immutable.
class SavePlan {
 public:
  struct Spec {
    // Array i has the name `names[i]` and the type `types[type_of[i]]`.
    std::vector<std::string> names;
    std::vector<uint32_t> type_of;
    std::vector<ArrayType> types;
    // The names after the arrays' own are aliases of these arrays.
    std::vector<uint32_t> alias_of;
    // For the types whose arrays are on devices.
    std::map<uint32_t, Placement> placements;
    ReplicaPolicy replicas;
    std::vector<Document> documents;
    size_t threads = 1;
  };

  struct Chunk {
    uint32_t array;
    uint32_t staged_at;  // Within its batch's snapshot.
    uint64_t index;
    uint32_t first_slice;
    uint32_t slice_count;  // 0 for a chunk of a host array.
  };

  explicit SavePlan(Spec spec);
  SavePlan(const SavePlan&) = delete;
  SavePlan& operator=(const SavePlan&) = delete;

  std::span<const NamedArray> arrays() const { return arrays_; }
  std::span<const Batch> batches() const { return batches_; }
  std::span<const Document> documents() const { return spec_.documents; }
  size_t chunk_count() const { return chunks_.size(); }
  size_t bytes() const { return bytes_; }

  // By the numbers that the placements give the devices.
  const std::map<size_t, size_t>& bytes_by_device() const { return bytes_by_device_; }

  // Null for a host array.
  const Placement* PlacementOf(uint32_t array) const;

  const ArrayType& TypeOf(const Chunk& chunk) const { return *arrays_[chunk.array].type; }
  std::span<const Chunk> ChunksOf(const Batch& batch) const {
    return std::span(chunks_).subspan(batch.first, batch.count);
  }
  std::span<const Slice> SlicesOf(const Chunk& chunk) const {
    return std::span(slices_).subspan(chunk.first_slice, chunk.slice_count);
  }

 private:
  void CutIntoChunks();
  void GroupIntoBatches();

  Spec spec_;
  std::vector<NamedArray> arrays_;
  std::vector<Chunk> chunks_;
  std::vector<Slice> slices_;
  std::vector<Batch> batches_;
  std::map<size_t, size_t> bytes_by_device_;
  size_t bytes_ = 0;
};

}  // namespace tensorkeep
