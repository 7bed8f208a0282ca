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
      transaction_(Transaction::For(
          storage, request_.path,
          {.overwrite = request_.overwrite, .sole_writer = request_.run != nullptr})) {
  for (ItemRequest& item : std::exchange(request_.items, {})) {
    for (const auto& [array, memories] : item.sources.shards) {
      for (const std::shared_ptr<Memory>& memory : memories) Claim(memory->device());
    }
    const size_t bytes = item.plan->bytes();
    const size_t files =
        std::clamp<size_t>(bytes / request_.least_bytes_per_file, 1, settings.io_threads());
    // A small file touches little of the buffer that it allocates.
    WriteSlots slots(files, bytes < kMiB ? 0 : storage.write_buffer_bytes(),
                     settings.memory_budget);
    items_.push_back(std::make_unique<ItemSave>(storage, std::move(item), std::move(slots),
                                                !request_.run || request_.incremental));
    for (const Batch& batch : items_.back()->plan().batches())
      waiting_.push_back({items_.back().get(), &batch});
  }
  unwritten_ = waiting_.size();
}

std::optional<Task> SaveJob::Next(Lane lane, Resources& resources) {
  // Before the snapshots fill the room.
  if (!failed() && unwritten_ > 0) {
    for (const auto& item : items_) item->slots.Borrow(resources.staging);
  }
  if (lane == Lane::kIo) return NextIo(resources);
  if (failed()) return std::nullopt;
  return lane == Lane::kCopy ? NextCopy(resources) : NextEncode(resources);
}

std::optional<Task> SaveJob::NextCopy(Resources& resources) {
  if (waiting_.empty()) return std::nullopt;
  const std::optional<MutableBytes> staging =
      resources.staging.TryTake(waiting_.front().batch->staged_bytes);
  if (!staging) return std::nullopt;
  Parcel parcel = TakeFront(waiting_);
  parcel.staging = parcel.snapshot = *staging;
  return CopyTask(parcel);
}

Task SaveJob::CopyTask(Parcel parcel) {
  const size_t cores = parcel.item->snapshot->CopiesByDma(*parcel.batch) ? 0 : 1;
  copying_ += cores;
  Task task{.uses_caller_memory = true};
  if (parcel.batch->on_devices) {
    task.start = [parcel](const Fence& fence) {
      parcel.item->snapshot->StartCopyFromDevices(*parcel.batch, parcel.snapshot, fence);
    };
  } else {
    task.run = [parcel] { parcel.item->snapshot->CopyFromHost(*parcel.batch, parcel.snapshot); };
  }
  task.finish = [this, parcel, cores] {
    copying_ -= cores;
    CountLeftCaller(*parcel.item);
    // One that holds transfer memory must not wait behind one that needs some.
    staged_.insert(parcel.transfer.empty() ? staged_.end() : staged_.begin(), parcel);
  };
  return task;
}

void SaveJob::CountLeftCaller(ItemSave& item) {
  result_.pinning_refused |= item.snapshot->pinning_refused();
  if (--item.batches_with_caller == 0) item.snapshot.reset();
}

std::optional<Task> SaveJob::NextEncode(Resources& resources) {
  // What a step can inherit is known only once it has begun.
  if (request_.run && target_.empty()) return std::nullopt;
  // Copies go first, so a batch that is still with the caller has found staging full.
  const bool has_room = !staged_.empty() && !staged_.front().transfer.empty();
  const bool direct = !has_room && !waiting_.empty();
  // Encoding could take the core of one of the last copies, for which the caller is waiting.
  if (!has_room && !direct && (staged_.empty() || copying_ > 0)) return std::nullopt;

  std::deque<Parcel>& queue = direct ? waiting_ : staged_;
  const Batch& batch = *queue.front().batch;
  const size_t encoded = RoundUp(batch.encoded_bytes, kDirectAlignment);
  if (!has_room) {
    const size_t extra = batch.on_devices ? batch.staged_bytes : batch.scratch_bytes;
    const std::optional<MutableBytes> transfer =
        resources.transfer.TryTake(encoded + (direct ? extra : 0));
    if (!transfer) return std::nullopt;
    queue.front().transfer = *transfer;
  }
  const auto parcel = std::make_shared<Parcel>(TakeFront(queue));
  if (direct && batch.on_devices) {
    parcel->snapshot = parcel->transfer.subspan(encoded);
    return CopyTask(*parcel);
  }
  return Task{
      .run =
          [this, parcel] {
            parcel->size = parcel->item->Encode(*parcel->batch, parcel->snapshot, parcel->transfer,
                                                request_.level);
          },
      .finish =
          [this, &resources, parcel, direct] {
            if (direct) CountLeftCaller(*parcel->item);
            resources.staging.Give(parcel->staging);
            if (parcel->size == 0) return CountWritten(*parcel, resources);  // All of it is shared.
            encoded_.push_back(*parcel);
          },
      .uses_caller_memory = direct,
  };
}

void SaveJob::CountWritten(Parcel& parcel, Resources& resources) {
  resources.transfer.Give(parcel.transfer);
  --unwritten_;
  if (!failed()) AddProgress(parcel.batch->array_bytes);
}

std::optional<Task> SaveJob::NextIo(Resources& resources) {
  if (failed() && phase_ < Phase::kEnd) phase_ = Phase::kEnd;
  switch (phase_) {
    case Phase::kBegin:
      if (request_.run && FollowsSave(resources, [&](const SaveJob& earlier) {
            return earlier.request_.run == request_.run;
          }))
        break;
      phase_ = Phase::kWrite;
      result_.until_begun = age();
      return Task{.run = [this] { Begin(); },
                  .finish = [this] { target_ = transaction_->target(); }};
    case Phase::kWrite:
      if (target_.empty()) break;
      if (unwritten_ > 0) return NextWrite(resources);
      phase_ = Phase::kSeal;
      result_.until_written = age();
      for (const auto& item : items_) item->QueueClosingWork(closing_);
      [[fallthrough]];
    case Phase::kSeal:
      if (!closing_.empty()) return Task{.run = TakeFront(closing_)};
      if (running() > 0) break;
      for (const auto& item : items_) item->slots.GiveBack(resources.staging);
      phase_ = Phase::kCommit;
      return Task{.run = [this] { Seal(); }};
    case Phase::kCommit: {
      // Saves to one place commit in the order of their calls, however each spelt the path.
      const auto may_be_same = [&](const SaveJob& earlier) {
        return earlier.target_.empty() ? !earlier.request_.run : earlier.target_ == target_;
      };
      if (running() > 0 || FollowsSave(resources, may_be_same)) break;
      phase_ = Phase::kEnd;
      return Task{.run = [this] { Commit(); }};
    }
    case Phase::kEnd:
      if (running() > 0) break;
      phase_ = Phase::kDone;
      return Task{.run = [this] {
        items_.clear();  // The caller may keep the job for long.
        transaction_->End();
        if (request_.run) request_.run->SetUnsaved(request_.path, !result_.committed);
      }};
    case Phase::kDone:
      break;
  }
  return std::nullopt;
}

std::optional<Task> SaveJob::NextWrite(Resources& resources) {
  if (encoded_.empty() || !encoded_.front().item->slots.HasIdle()) return std::nullopt;
  Parcel parcel = TakeFront(encoded_);
  const WriteSlots::Slot slot = parcel.item->slots.Take();
  return Task{
      .run =
          [parcel, slot] {
            parcel.item->Write(*parcel.batch, parcel.transfer.first(parcel.size), slot);
          },
      .finish =
          [this, &resources, parcel, slot]() mutable {
            parcel.item->slots.Put(slot);
            CountWritten(parcel, resources);
          },
  };
}

bool SaveJob::FollowsSave(const Resources& resources,
                          const std::function<bool(const SaveJob&)>& test) const {
  for (const std::shared_ptr<Job>& job : resources.jobs) {
    if (job.get() == this) break;
    const auto* earlier = dynamic_cast<const SaveJob*>(job.get());
    if (earlier != nullptr && test(*earlier)) return true;
  }
  return false;
}

void SaveJob::LetGo(Resources& resources) {
  for (const auto& item : items_) item->slots.GiveBack(resources.staging);
  for (std::deque<Parcel>* parcels : {&staged_, &encoded_}) {
    for (Parcel& parcel : std::exchange(*parcels, {})) {
      resources.staging.Give(parcel.staging);
      resources.transfer.Give(parcel.transfer);
    }
  }
}

void SaveJob::Begin() {
  transaction_->Begin();
  for (const auto& item : items_) item->Begin(transaction_->directory(), request_.run.get());
}

void SaveJob::Seal() {
  uint64_t linked = 0;
  for (const auto& item : items_) {
    result_.stored_bytes += item->Seal(transaction_->target(), request_.incremental);
    linked += item->linked_bytes();
  }
  if (request_.run) {
    SealedDirectory step(storage_, transaction_->directory());
    for (const Document& document : request_.step_documents) step.Write(document);
    result_.stored_bytes += step.Seal();
  }
  result_.written_bytes = result_.stored_bytes - linked;
}

void SaveJob::Commit() {
  transaction_->Commit();
  result_.committed = true;
  if (!request_.incremental) return;
  for (const auto& item : items_) item->Committed(*request_.run);
}

}  // namespace tensorkeep
