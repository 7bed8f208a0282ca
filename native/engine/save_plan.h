#pragma once

#include <string>
#include <vector>

#include "checkpoint/writer.h"

namespace tensorkeep {

// Chunks that travel together: one copy, one encoding task, one write.
struct Batch {
  size_t first = 0;  // In SavePlan::chunks.
  size_t count = 0;
  size_t array_bytes = 0;    // The caller's bytes in it.
  size_t staged_bytes = 0;   // Room for a snapshot of it.
  size_t encoded_bytes = 0;  // Room for it encoded.
  size_t scratch_bytes = 0;  // Room to assemble one chunk, if it is encoded with no snapshot.
};

// All about a save that follows from the structure of the tree, and so serves every save of that
// structure. Immutable.
class SavePlan {
 public:
  struct Chunk {
    uint32_t array;
    uint64_t index;
  };

  // Array i has the name `names[i]` and the type `types[type_of[i]]`.
  SavePlan(std::vector<ArrayType> types, std::vector<std::string> names,
           std::span<const uint32_t> type_of, std::vector<Document> documents, size_t threads);
  SavePlan(const SavePlan&) = delete;
  SavePlan& operator=(const SavePlan&) = delete;

  std::span<const NamedArray> arrays() const { return arrays_; }
  std::span<const Chunk> chunks() const { return chunks_; }
  std::span<const Batch> batches() const { return batches_; }
  std::span<const Document> documents() const { return documents_; }
  size_t bytes() const { return bytes_; }

  // Chunks start at multiples of this within a snapshot.
  static constexpr size_t kStagingAlignment = 64;

 private:
  void AddChunk(Chunk chunk, size_t batch_limit);

  std::vector<ArrayType> types_;
  std::vector<Document> documents_;
  std::vector<NamedArray> arrays_;
  std::vector<Chunk> chunks_;
  std::vector<Batch> batches_;
  size_t bytes_ = 0;
};

}  // namespace tensorkeep
