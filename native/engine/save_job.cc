#include "engine/save_job.h"

#include <algorithm>
#include <utility>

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
      records_(request_.plan->chunk_count()) {
  for (const auto& [array, memories] : request_.sources.shards) {
    for (const std::shared_ptr<Memory>& memory : memories) Claim(memory->device());
  }
  snapshot_ = std::make_unique<Snapshot>(request_.plan, std::move(request_.sources));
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
  ++next_batch_;
  return CopyTask({.batch = &batch, .staging = *staging, .snapshot = *staging});
}

Task SaveJob::CopyTask(Parcel parcel) {
  ++copying_;
  Task task{.uses_caller_memory = true};
  if (parcel.batch->on_devices) {
    task.start = [this, parcel](const Fence& fence) {
      snapshot_->StartCopyFromDevices(*parcel.batch, parcel.snapshot, fence);
    };
  } else {
    task.run = [this, parcel] { snapshot_->CopyFromHost(*parcel.batch, parcel.snapshot); };
  }
  task.finish = [this, parcel] {
    --copying_;
    CountLeftCaller();
    // One that holds transfer memory must not wait behind one that needs some.
    staged_.insert(parcel.transfer.empty() ? staged_.end() : staged_.begin(), parcel);
  };
  return task;
}

void SaveJob::CountLeftCaller() {
  pinning_refused_ = snapshot_->pinning_refused();
  if (++left_caller_ == batch_count_) snapshot_.reset();
}

std::optional<Task> SaveJob::NextEncode(Resources& resources) {
  const auto parcel = std::make_shared<Parcel>();
  if (!staged_.empty() && !staged_.front().transfer.empty()) {
    *parcel = TakeFront(staged_);
  } else if (NeedsCallerMemory()) {
    // Copies go first, so a batch that is still with the caller has found staging full.
    const Batch& batch = request_.plan->batches()[next_batch_];
    const size_t encoded = RoundUp(batch.encoded_bytes, kDirectAlignment);
    const std::optional<MutableBytes> transfer = resources.transfer.TryTake(
        encoded + (batch.on_devices ? batch.staged_bytes : batch.scratch_bytes));
    if (!transfer) return std::nullopt;
    ++next_batch_;
    *parcel = {.batch = &batch, .transfer = *transfer};
    if (batch.on_devices) {
      parcel->snapshot = transfer->subspan(encoded);
      return CopyTask(*parcel);
    }
  } else {
    // Encoding could take the core of one of the last copies, for which the caller is waiting.
    if (staged_.empty() || copying_ > 0) return std::nullopt;
    const std::optional<MutableBytes> transfer =
        resources.transfer.TryTake(staged_.front().batch->encoded_bytes);
    if (!transfer) return std::nullopt;
    *parcel = TakeFront(staged_);
    parcel->transfer = *transfer;
  }
  const bool in_place = parcel->snapshot.empty();
  return Task{
      .run = [this, parcel] { parcel->size = Encode(*parcel); },
      .finish =
          [this, &resources, parcel, in_place] {
            if (in_place) CountLeftCaller();
            resources.staging.Give(parcel->staging);
            encoded_.push_back(*parcel);
          },
      .uses_caller_memory = in_place,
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
        snapshot_.reset();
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
            resources.transfer.Give(parcel.transfer);
            idle_files_.push_back(file);
            ++written_;
            if (!failed()) AddProgress(parcel.batch->array_bytes);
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
  for (std::deque<Parcel>* parcels : {&staged_, &encoded_}) {
    for (Parcel& parcel : std::exchange(*parcels, {})) {
      resources.staging.Give(parcel.staging);
      resources.transfer.Give(parcel.transfer);
    }
  }
}

size_t SaveJob::Encode(const Parcel& parcel) {
  const MutableBytes out = parcel.transfer;
  size_t size = 0;
  for (size_t i = parcel.batch->first;
       const SavePlan::Chunk& chunk : request_.plan->ChunksOf(*parcel.batch)) {
    const ArrayType& type = request_.plan->TypeOf(chunk);
    const uint8_t* bytes =
        parcel.snapshot.empty()
            ? snapshot_->ChunkInPlace(chunk, out.last(parcel.batch->scratch_bytes))
            : &parcel.snapshot[chunk.staged_at];
    const Bytes encoded =
        type.codec.Encode({bytes, type.grid.chunk_bytes()}, request_.level, out.subspan(size));
    records_[i++] = {.array = chunk.array,
                     .chunk = chunk.index,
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
  const uint64_t offset = writer_->Append(file, parcel.transfer.first(parcel.size));
  for (ChunkRecord& record :
       std::span(records_).subspan(parcel.batch->first, parcel.batch->count)) {
    record.file = static_cast<uint32_t>(file);
    record.offset += offset;
  }
}

}  // namespace tensorkeep
