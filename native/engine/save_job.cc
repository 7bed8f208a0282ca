#include "engine/save_job.h"

#include <algorithm>

#include "slicing/stream_copy.h"

namespace tensorkeep {
namespace {

template <typename T>
T TakeFront(std::deque<T>& queue) {
  T front = queue.front();
  queue.pop_front();
  return front;
}

}  // namespace

SaveJob::SaveJob(Storage& storage, SaveRequest request, const Settings& settings)
    : storage_(storage),
      request_(std::move(request)),
      batch_count_(request_.plan->batches().size()),
      file_count_(std::clamp<size_t>(request_.plan->bytes() / request_.least_bytes_per_file, 1,
                                     settings.io_threads())),
      transaction_(storage, request_.path, request_.overwrite),
      records_(request_.plan->chunks().size()) {
  for (size_t file = 0; file < file_count_; ++file) idle_files_.push_back(file);
}

std::optional<Task> SaveJob::Next(Lane lane, Resources& resources) {
  if (lane == Lane::kIo) return NextIo(resources);
  if (failed()) return std::nullopt;
  return lane == Lane::kCopy ? NextCopy(resources) : NextEncode(resources);
}

std::optional<Task> SaveJob::NextCopy(Resources& resources) {
  if (!NeedsCallerMemory()) return std::nullopt;
  const Batch& batch = request_.plan->batches()[next_batch_];
  const std::optional<MutableBytes> staging = resources.staging.TryTake(batch.staged_bytes);
  if (!staging) return std::nullopt;
  const Parcel parcel{next_batch_++, *staging};
  ++copying_;
  return Task{
      .run = [this, &batch, parcel] { Copy(batch, parcel.memory); },
      .finish =
          [this, parcel] {
            --copying_;
            staged_.push_back(parcel);
          },
      .uses_caller_memory = true,
  };
}

std::optional<Task> SaveJob::NextEncode(Resources& resources) {
  // Copies go first, so a batch that is still with the caller has found staging full.
  const bool direct = NeedsCallerMemory();
  // Encoding could take the core of the last copy, for which the caller is waiting.
  if (!direct && (staged_.empty() || copying_ > 0)) return std::nullopt;
  const Batch& batch = request_.plan->batches()[direct ? next_batch_ : staged_.front().batch];
  const std::optional<MutableBytes> out = resources.transfer.TryTake(
      RoundUp(batch.encoded_bytes, kDirectAlignment) + (direct ? batch.scratch_bytes : 0));
  if (!out) return std::nullopt;
  Parcel in = direct ? Parcel{next_batch_++, {}} : TakeFront(staged_);
  const auto encoded = std::make_shared<Parcel>(Parcel{in.batch, *out});
  return Task{
      .run = [this, &batch, in,
              encoded] { encoded->size = Encode(batch, in.memory, encoded->memory); },
      .finish =
          [this, &resources, in, encoded]() mutable {
            resources.staging.Give(in.memory);
            encoded_.push_back(*encoded);
          },
      .uses_caller_memory = direct,
  };
}

std::optional<Task> SaveJob::NextIo(Resources& resources) {
  if (failed() && phase_ < Phase::kEnd) phase_ = Phase::kEnd;
  switch (phase_) {
    case Phase::kBegin:
      phase_ = Phase::kWrite;
      return Task{
          .run =
              [this] {
                transaction_.Begin();
                writer_ = std::make_unique<CheckpointWriter>(storage_, transaction_.directory(),
                                                             file_count_);
              },
          .finish = [this] { target_ = transaction_.target(); },
      };
    case Phase::kWrite:
      if (target_.empty()) return std::nullopt;
      if (written_ < batch_count_) return NextWrite(resources);
      phase_ = Phase::kSeal;
      QueueClosingWork();
      [[fallthrough]];
    case Phase::kSeal:
      if (!closing_.empty()) return Task{.run = TakeFront(closing_)};
      if (running() > 0) return std::nullopt;
      phase_ = Phase::kCommit;
      return Task{.run = [this] { stored_bytes_ = writer_->Seal(); }};
    case Phase::kCommit:
      if (running() > 0 || !MayCommit(resources)) return std::nullopt;
      phase_ = Phase::kEnd;
      return Task{.run = [this] { transaction_.Commit(); }};
    case Phase::kEnd:
      if (running() > 0) return std::nullopt;
      phase_ = Phase::kDone;
      return Task{.run = [this] {
        writer_.reset();
        transaction_.End();
        request_ = {};  // The caller may keep the job for long.
        records_ = std::vector<ChunkRecord>();
      }};
    case Phase::kDone:
      break;
  }
  return std::nullopt;
}

std::optional<Task> SaveJob::NextWrite(Resources& resources) {
  if (encoded_.empty() || idle_files_.empty()) return std::nullopt;
  Parcel parcel = TakeFront(encoded_);
  const size_t file = TakeFront(idle_files_);
  return Task{
      .run = [this, parcel, file] { Write(parcel, file); },
      .finish =
          [this, &resources, parcel, file]() mutable {
            resources.transfer.Give(parcel.memory);
            idle_files_.push_back(file);
            ++written_;
            if (!failed()) AddProgress(request_.plan->batches()[parcel.batch].array_bytes);
          },
  };
}

// The index, the data files' syncs and the documents can all go side by side.
void SaveJob::QueueClosingWork() {
  closing_.emplace_back([this] { writer_->WriteIndex(request_.plan->arrays(), records_); });
  for (size_t file = 0; file < file_count_; ++file) {
    closing_.emplace_back([this, file] { writer_->FinishDataFile(file); });
  }
  for (const auto documents :
       {request_.plan->documents(), std::span<const Document>(request_.documents)}) {
    for (const Document& document : documents) {
      closing_.emplace_back([this, &document] { writer_->WriteDocument(document); });
    }
  }
}

// Saves to one place commit in the order of their calls, however each spelt the path.
bool SaveJob::MayCommit(const Resources& resources) const {
  for (const std::shared_ptr<Job>& job : resources.jobs) {
    if (job.get() == this) break;
    const auto* earlier = dynamic_cast<const SaveJob*>(job.get());
    if (earlier != nullptr && (earlier->target_.empty() || earlier->target_ == target_))
      return false;
  }
  return true;
}

void SaveJob::LetGo(Resources& resources) {
  for (Parcel& parcel : staged_) resources.staging.Give(parcel.memory);
  for (Parcel& parcel : encoded_) resources.transfer.Give(parcel.memory);
  staged_.clear();
  encoded_.clear();
}

void SaveJob::Copy(const Batch& batch, MutableBytes staging) const {
  uint8_t* to = staging.data();
  for (const auto [array, index] : request_.plan->chunks().subspan(batch.first, batch.count)) {
    const ChunkGrid& grid = request_.plan->arrays()[array].type->grid;
    grid.Gather(request_.sources[array], index, to);
    to += RoundUp(grid.chunk_bytes(), SavePlan::kStagingAlignment);
  }
  FinishStreamCopies();
}

size_t SaveJob::Encode(const Batch& batch, Bytes staged, MutableBytes out) {
  const uint8_t* next_staged = staged.data();
  size_t size = 0;
  for (size_t i = batch.first; i < batch.first + batch.count; ++i) {
    const auto [array, index] = request_.plan->chunks()[i];
    const auto& [grid, codec, document] = *request_.plan->arrays()[array].type;
    const uint8_t* chunk = next_staged;
    if (!staged.empty()) {
      next_staged += RoundUp(grid.chunk_bytes(), SavePlan::kStagingAlignment);
    } else if (const std::optional<size_t> offset = grid.OffsetIfContiguous(index)) {
      chunk = request_.sources[array] + *offset;
    } else {
      uint8_t* const scratch = out.last(batch.scratch_bytes).data();
      grid.Gather(request_.sources[array], index, scratch);
      FinishStreamCopies();
      chunk = scratch;
    }
    const Bytes encoded =
        codec.Encode({chunk, grid.chunk_bytes()}, request_.level, out.subspan(size));
    records_[i] = {.array = array,
                   .chunk = index,
                   .offset = size,
                   .length = static_cast<uint32_t>(encoded.size()),
                   .checksum = ChunkCodec::Checksum(encoded)};
    size += encoded.size();
  }
  const size_t padded = RoundUp(size, kDirectAlignment);
  std::fill(out.data() + size, out.data() + padded, 0);
  return padded;
}

void SaveJob::Write(const Parcel& parcel, size_t file) {
  const uint64_t offset = writer_->Append(file, parcel.memory.first(parcel.size));
  const Batch& batch = request_.plan->batches()[parcel.batch];
  for (ChunkRecord& record : std::span(records_).subspan(batch.first, batch.count)) {
    record.file = static_cast<uint32_t>(file);
    record.offset += offset;
  }
}

}  // namespace tensorkeep
