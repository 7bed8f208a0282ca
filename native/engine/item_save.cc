#include "engine/item_save.h"

#include <algorithm>

#include "storage/files.h"

namespace tensorkeep {

ItemSave::ItemSave(Storage& storage, ItemRequest request, WriteSlots write_slots, bool share)
    : slots(std::move(write_slots)),
      snapshot(std::make_unique<Snapshot>(request.plan, std::move(request.sources))),
      batches_with_caller(request.plan->batches().size()),
      storage_(storage),
      name_(std::move(request.name)),
      plan_(std::move(request.plan)),
      documents_(std::move(request.documents)),
      file_count_(slots.file_count()),
      share_(share),
      sharing_(storage),
      records_(plan_->chunk_count()) {}

void ItemSave::Begin(const std::string& save_directory, Run* run) {
  directory_ = std::make_unique<SealedDirectory>(
      storage_, name_.empty() ? save_directory : JoinPath(save_directory, name_));
  if (!name_.empty()) storage_.MakeDirectory(directory_->path(), 0777);
  writer_ = std::make_unique<CheckpointWriter>(storage_, *directory_, file_count_);
  if (share_ && run != nullptr) sharing_.Inherit(*run, name_, *writer_);
}

size_t ItemSave::Encode(const Batch& batch, Bytes staged, MutableBytes out, int level) {
  size_t size = 0;
  for (size_t next = batch.first; const SavePlan::Chunk& chunk : plan_->ChunksOf(batch)) {
    const size_t record = next++;
    const ArrayType& type = plan_->TypeOf(chunk);
    const Bytes bytes(staged.empty() ? snapshot->ChunkInPlace(chunk, out.last(batch.scratch_bytes))
                                     : &staged[chunk.staged_at],
                      type.grid.chunk_bytes());
    records_[record] = {chunk.array, chunk.index};
    if (share_ && bytes.size() >= ChunkSharing::kLeastBytes &&
        sharing_.Share(record, {FingerprintOf(bytes), bytes.size(), type.codec.shuffle_width()})) {
      continue;
    }
    const Bytes encoded = type.codec.Encode(bytes, level, out.subspan(size));
    records_[record].place = {.offset = size,
                              .length = static_cast<uint32_t>(encoded.size()),
                              .checksum = ChunkCodec::Checksum(encoded)};
    size += encoded.size();
  }
  const size_t padded = RoundUp(size, kDirectAlignment);
  std::fill(out.data() + size, out.data() + padded, 0);
  return padded;
}

void ItemSave::Write(const Batch& batch, Bytes encoded, WriteSlots::Slot slot) {
  const uint64_t offset = writer_->Append(slot.file, encoded, slot.buffer);
  // The places of shared chunks are settled later.
  for (ChunkRecord& record : std::span(records_).subspan(batch.first, batch.count)) {
    record.place.file = slot.file;
    record.place.offset += offset;
  }
}

void ItemSave::QueueClosingWork(std::deque<std::function<void()>>& work) {
  work.emplace_back([this] {
    sharing_.Settle(records_, *writer_);
    writer_->WriteIndex(plan_->arrays(), records_);
  });
  for (uint32_t file = 0; file < file_count_; ++file) {
    work.emplace_back([this, file] { writer_->FinishDataFile(file); });
  }
  for (const auto documents : {plan_->documents(), std::span(documents_)}) {
    for (const Document& document : documents)
      work.emplace_back([this, &document] { directory_->Write(document); });
  }
}

uint64_t ItemSave::Seal(const std::string& target, bool bequeath) {
  if (bequeath) heir_ = sharing_.Bequeath(records_, *writer_, JoinPath(target, name_));
  return directory_->Seal();
}

}  // namespace tensorkeep
