#include "engine/save_plan.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/layout.h"
#include "ocdbt/ocdbt.h"

namespace tensorkeep {
namespace {

// Refuses what the reader would refuse, before anything is written.
void CheckIndexSize(std::span<const NamedArray> arrays, std::span<const ArrayType> types) {
  size_t keys = 0;
  size_t name_bytes = 0;
  size_t index_bytes = 0;
  for (const auto& [name, type] : arrays) {
    const size_t own_keys = 1 + type->grid.chunk_count();
    keys += own_keys;
    if (keys > ocdbt::kMaxKeys) {
      throw Error(Code::kLimit, Concat("it has over ", ocdbt::kMaxKeys, " arrays and chunks"));
    }
    name_bytes += name.size();
    index_bytes += type->document.size() + own_keys * 2 * (name.size() + 32);
  }
  size_t document_bytes = 0;
  for (const ArrayType& type : types) document_bytes += type.document.size();
  if (std::max(name_bytes, document_bytes) > kMaxTreeFileBytes ||
      index_bytes > ocdbt::kMaxSpeltOutBytes / 4 * 3) {
    throw Error(Code::kLimit, "its paths and shapes are too many or too long for one index");
  }
}

}  // namespace

SavePlan::SavePlan(std::vector<ArrayType> types, std::vector<std::string> names,
                   std::span<const uint32_t> type_of, std::vector<Document> documents,
                   size_t threads)
    : types_(std::move(types)), documents_(std::move(documents)) {
  arrays_.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    if (i >= type_of.size() || type_of[i] >= types_.size()) {
      throw Error(Code::kInvalidArgument, "an array of the plan has no type");
    }
    const ArrayType& type = types_[type_of[i]];
    arrays_.push_back({std::move(names[i]), &type});
    bytes_ += type.grid.array_bytes();
  }
  CheckIndexSize(arrays_, types_);
  // Large batches make large writes, but a small state must still spread over the threads.
  const size_t batch_limit = std::clamp(bytes_ / (threads * 16), 256 * kKiB, kMaxChunkBytes);
  for (uint32_t array = 0; array < arrays_.size(); ++array) {
    for (uint64_t index = 0; index < arrays_[array].type->grid.chunk_count(); ++index) {
      AddChunk({array, index}, batch_limit);
    }
  }
}

void SavePlan::AddChunk(Chunk chunk, size_t batch_limit) {
  const auto& [grid, codec, document] = *arrays_[chunk.array].type;
  const size_t staged = RoundUp(grid.chunk_bytes(), kStagingAlignment);
  const size_t encoded = codec.EncodedBound(grid.chunk_bytes());
  if (batches_.empty() || batches_.back().staged_bytes + staged > batch_limit ||
      batches_.back().encoded_bytes + encoded > batch_limit) {
    batches_.push_back({.first = chunks_.size()});
  }
  Batch& batch = batches_.back();
  ++batch.count;
  batch.array_bytes += grid.BytesInside(chunk.index);
  batch.staged_bytes += staged;
  batch.encoded_bytes += encoded;
  if (!grid.OffsetIfContiguous(chunk.index)) {
    batch.scratch_bytes = std::max(batch.scratch_bytes, grid.chunk_bytes());
  }
  chunks_.push_back(chunk);
}

}  // namespace tensorkeep
