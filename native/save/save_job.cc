#include "save/save_job.h"

#include <algorithm>
#include <utility>

#include "codec/blosc.h"
#include "run/checked_file.h"
#include "save/publisher.h"
#include "scheduler/job.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// A GPU copies to the host in order, so the loop's own readbacks wait behind at most so many.
constexpr size_t kMaxDrainingBatches = 4;

template <typename T>
T TakeFront(std::deque<T>& queue) {
  T front = std::move(queue.front());
  queue.pop_front();
  return front;
}

// Has the system provide the first `size` bytes of staging.
class StagingJob : public Job {
 public:
  explicit StagingJob(size_t size) : size_(size) {}

 private:
  std::optional<Task> Next(Lane lane) override REQUIRES(engine_lock) {
    if (lane != Lane::kCompute || Finished()) return std::nullopt;
    const MutableBytes pages =
        staging().TouchUpTo(std::min(size_, staging().touched() + 16 * kMiB));
    is_finished_ = pages.empty();
    return Task{.run = [pages] { PopulatePages(pages); }};
  }

  bool Finished() const override REQUIRES(engine_lock) { return is_finished_ || failed(); }

  const size_t size_;
  bool is_finished_ GUARDED_BY(engine_lock) = false;
};

// Readers keep every data file open, so a large cluster makes fewer for each process.
size_t FileCount(const SavePlan& plan, const SaveRequest& request, const Settings& settings) {
  const size_t most =
      std::clamp<size_t>(256 / plan.ranks().size(), 1, settings.io_streams(request.path));
  return std::clamp<size_t>(plan.written_bytes() / request.min_bytes_per_file, 1, most);
}

}  // namespace

SaveJob::SaveJob(Repository& repository, SaveRequest request, const Settings& settings)
    : request_(std::move(request)),
      threads_(settings.threads),
      most_writes_(settings.io_permits(request_.path)),
      may_inherit_(request_.run || (!request_.items.empty() && !request_.items[0].base.empty())) {
  order.storage = StorageNameOf(request_.path);
  // Ranks may be threads of one process.
  const auto member =
      reinterpret_cast<uintptr_t>(request_.cluster ? request_.cluster->coordinator : nullptr);
  if (request_.run) {
    order.series = {Concat("run ", request_.run->directory(), " ", member)};
  } else if (request_.cluster) {
    // A process that ran far ahead of the others would miss the deadlines of its waits for them.
    order.series = {Concat("cluster ", member), true};
  }
  for (ItemRequest& item : std::exchange(request_.items, {})) {
    order.bytes += item.plan->written_bytes();
    // A small file touches little of the buffer that it allocates.
    const size_t buffer = item.plan->written_bytes() < kMiB
                              ? 0
                              : repository.sink().write_buffer_bytes(item.plan->EncodedBound());
    OutputFiles outputs(FileCount(*item.plan, request_, settings), buffer, settings.memory_budget,
                        item.plan->written_bytes());
    items_.push_back(std::make_unique<ItemSave>(repository, std::move(item), std::move(outputs),
                                                request_.run.get(),
                                                !request_.run || request_.incremental));
    const Snapshot& snapshot = *items_.back()->snapshot;
    order.devices.merge(snapshot.Devices());
    for (const Batch& batch : items_.back()->plan().batches()) {
      std::deque<InFlightBatch>& unless_spare =
          batch.access == Access::kCopy ? with_caller_ : in_place_;
      (snapshot.IsInSpareMemory(batch) ? in_spare_ : unless_spare)
          .push_back({items_.back().get(), &batch});
      if (snapshot.IsInSpareMemory(batch)) result_.device_snapshot_bytes += batch.array_bytes;
    }
  }
  unwritten_ = with_caller_.size() + in_spare_.size() + in_place_.size();
  const Publisher::Save save{repository, request_, items_, result_};
  const bool only_compares = !items_.empty() && items_[0]->plan().only_compares();
  publisher_ = request_.cluster ? NewClusterPublisher(save, *request_.cluster)
               : only_compares  ? NewComparePublisher(save)
                                : std::make_unique<LocalPublisher>(save);
  order.find_target = publisher_->TargetFinder();
}

Job::Copies SaveJob::copies() const {
  if (with_caller_.empty()) return Copies::kNone;
  return out_of_staging_ ? Copies::kOutOfStaging : Copies::kSome;
}

std::optional<Task> SaveJob::Next(Lane lane) {
  // A transfer arena and upload buffers may come out of staging, so they are taken before the
  // snapshots fill it.
  if (!failed() && unwritten_ > 0) {
    if (!staging_before_) staging_before_ = staging().touched();
    ClaimTransfer();
    for (const auto& item : items_) item->outputs.Borrow(staging());
  }
  if (lane == Lane::kIo) return NextIo();
  if (failed()) return std::nullopt;
  if (lane == Lane::kCopy) return NextCopy();
  return is_open_ && !unchecked_.empty() ? NextDrop() : NextEncode();
}

std::optional<Task> SaveJob::NextCopy() {
  if (with_caller_.empty()) return std::nullopt;
  if (with_caller_.front().item->snapshot->IsCheckedInPlace(*with_caller_.front().batch)) {
    InFlightBatch flight = TakeFront(with_caller_);
    return Task{.run = [flight] { flight.item->Check(*flight.batch); },
                .finish =
                    [this, flight]() REQUIRES(engine_lock) mutable {
                      CountReleased(*flight.item);
                      CountWritten(flight);
                    },
                .uses_caller_memory = true};
  }
  if (!with_caller_.front().batch->on_devices && request_.level == blosc::kAutoLevel &&
      (!request_.may_copy_first || choice_.Next() == SnapshotChoice::Way::kEncode)) {
    return NextPass();
  }
  const std::optional<MutableBytes> room =
      staging().TryTake(with_caller_.front().batch->staged_bytes);
  has_lacked_staging_ |= out_of_staging_ = !room;
  if (!room) return std::nullopt;
  InFlightBatch flight = TakeFront(with_caller_);
  flight.staging = flight.snapshot = *room;
  return CopyTask(flight);
}

std::optional<Task> SaveJob::NextPass() {
  constexpr size_t kMostBatchesInRoom = 8;
  const Batch& batch = *with_caller_.front().batch;
  const size_t size = RoundUp(batch.encoded_bytes, kDirectAlignment) + batch.scratch_bytes;
  const size_t batches =
      std::clamp<size_t>(with_caller_.size() / threads_ / 2, 1, kMostBatchesInRoom);
  const MutableBytes room = rooms_.Take(staging(), size, batches * size);
  has_lacked_staging_ |= out_of_staging_ = room.empty();
  if (room.empty()) return std::nullopt;
  const auto flight = std::make_shared<InFlightBatch>(TakeFront(with_caller_));
  ++copying_;
  choice_.NoteStart(SnapshotChoice::Way::kEncode);
  return Task{.run =
                  [this, flight, room, knows_stored = is_open_ || !may_inherit_] {
                    flight->encoded = flight->item->Encode(*flight->batch, {}, room, request_.level,
                                                           knows_stored);
                  },
              .finish =
                  [this, flight, room, begun = age()]() REQUIRES(engine_lock) {
                    --copying_;
                    choice_.NoteTime(SnapshotChoice::Way::kEncode, flight->batch->staged_bytes,
                                     age() - begun);
                    flight->staging = rooms_.Keep(room, flight->encoded.size);
                    CountReleased(*flight->item);
                    CountEncoded(std::move(*flight));
                  },
              .uses_caller_memory = true};
}

Task SaveJob::CopyTask(const InFlightBatch& flight) {
  const size_t cores = flight.item->snapshot->CopiesByDma(*flight.batch) ? 0 : 1;
  const size_t drains = flight.item->snapshot->IsInSpareMemory(*flight.batch) ? 1 : 0;
  copying_ += cores;
  draining_ += drains;
  Task task{.uses_caller_memory = drains == 0};
  if (flight.batch->on_devices) {
    task.start = [flight](const Fence& fence) {
      flight.item->snapshot->StartCopyFromDevices(*flight.batch, flight.snapshot, fence);
    };
  } else {
    task.run = [flight] { flight.item->snapshot->CopyFromHost(*flight.batch, flight.snapshot); };
    choice_.NoteStart(SnapshotChoice::Way::kCopy);
  }
  task.finish = [this, flight, cores, drains, begun = age()]() REQUIRES(engine_lock) {
    if (!flight.batch->on_devices)
      choice_.NoteTime(SnapshotChoice::Way::kCopy, flight.batch->staged_bytes, age() - begun);
    copying_ -= cores;
    draining_ -= drains;
    CountReleased(*flight.item);
    // Batches that already hold a transfer buffer go first. Otherwise a batch that needs a buffer
    // could wait for ever on one queued behind it.
    staged_.insert(flight.transfer.empty() ? staged_.end() : staged_.begin(), flight);
  };
  return task;
}

void SaveJob::CountReleased(ItemSave& item) {
  result_.pinning_refused |= item.snapshot->pinning_refused();
  if (with_caller_.empty()) rooms_.GiveBack(staging());
  if (--item.batches_with_caller == 0) Discard(std::move(item.snapshot));
}

std::deque<SaveJob::InFlightBatch>* SaveJob::QueueToEncode() {
  // What a save can inherit is known only once it is open. And a save of a cluster must not hold
  // transfer memory while it waits for another process, which may be waiting for an earlier save.
  if ((may_inherit_ || request_.cluster) && !is_open_) return nullptr;
  if (!staged_.empty() && !staged_.front().transfer.empty()) return &staged_;
  // Copies go first, so a batch that is still with the caller has found staging full.
  if (!with_caller_.empty()) return &with_caller_;
  // The caller is waiting for the last copies. Encoding begins beside them only on threads that
  // they do not need, less one, whose core is kept for the caller.
  if (copying_ > 0 && running() + 1 >= threads_) return nullptr;
  if (!staged_.empty()) return &staged_;
  if (!in_spare_.empty() && draining_ < kMaxDrainingBatches) return &in_spare_;
  return gate_is_open() && !in_place_.empty() ? &in_place_ : nullptr;
}

std::optional<Task> SaveJob::NextEncode() {
  std::deque<InFlightBatch>* const queue = QueueToEncode();
  if (queue == nullptr) return std::nullopt;
  const bool direct = queue == &with_caller_;
  const bool in_place = queue != &staged_;
  const Batch& batch = *queue->front().batch;
  const size_t encoded = RoundUp(batch.encoded_bytes, kDirectAlignment);
  if (queue->front().transfer.empty()) {
    const size_t extra = batch.on_devices ? batch.staged_bytes : batch.scratch_bytes;
    queue->front().transfer = TryTakeTransfer(encoded + (in_place ? extra : 0));
    if (queue->front().transfer.empty()) return std::nullopt;
  }
  const auto flight = std::make_shared<InFlightBatch>(TakeFront(*queue));
  if (in_place && batch.on_devices) {
    flight->snapshot = flight->transfer.subspan(encoded);
    return CopyTask(*flight);
  }
  return Task{
      .run =
          [this, flight] {
            flight->encoded = flight->item->Encode(*flight->batch, flight->snapshot,
                                                   flight->transfer, request_.level, true);
          },
      .finish =
          [this, flight, in_place]() REQUIRES(engine_lock) {
            if (in_place) CountReleased(*flight->item);
            staging().Give(flight->staging);
            CountEncoded(std::move(*flight));
          },
      .uses_caller_memory = direct,
  };
}

std::optional<Task> SaveJob::NextDrop() {
  const auto flight = std::make_shared<InFlightBatch>(TakeFront(unchecked_));
  return Task{
      .run =
          [flight] { flight->item->DropStored(*flight->batch, flight->encoded, flight->output()); },
      .finish = [this, flight]() REQUIRES(engine_lock) { CountEncoded(std::move(*flight)); }};
}

void SaveJob::CountEncoded(InFlightBatch flight) {
  if (!flight.encoded.inherited.empty()) {
    inherited_.emplace_back(flight.item, std::exchange(flight.encoded.inherited, {}));
    ++unwritten_;
  }
  if (flight.encoded.size == 0) return CountWritten(flight);
  if (!flight.encoded.unchecked.empty()) return unchecked_.push_back(std::move(flight));
  flight.place = flight.item->outputs.Append(flight.encoded.size);
  encoded_.push_back(std::move(flight));
}

void SaveJob::CountWritten(InFlightBatch& flight) {
  staging().Give(flight.staging);
  GiveTransfer(flight.transfer);
  --unwritten_;
  if (!failed()) AddProgress(flight.batch->array_bytes);
}

std::optional<Task> SaveJob::NextIo() {
  if (failed() && phase_ < Phase::kEnd) {
    stages_.clear();
    phase_ = Phase::kCommit;
  }
  while (stages_.empty() && TryNextPhase()) {
  }
  if (phase_ != Phase::kWrite) return NextOfStage();
  std::optional<Task> write = NextWrite();
  return write ? std::move(write) : NextCheck();
}

bool SaveJob::TryNextPhase() {
  switch (phase_) {
    case Phase::kQueue:
      result_.until_begun = age();
      stages_ = publisher_->Open();
      break;
    case Phase::kOpen:
      break;
    case Phase::kWrite:
      if (unwritten_ > 0 || !gate_is_open()) return false;
      result_.until_written = age();
      stages_ = publisher_->Close();
      break;
    case Phase::kClose:
      for (const auto& item : items_) item->outputs.GiveBack(staging());
      if (!MayCommit()) return false;
      stages_ = publisher_->Commit();
      break;
    case Phase::kCommit:
      if (running() > 0) return false;

      // What other processes wrote counts now.
      if (request_.cluster && !failed()) {
        for (const auto& item : items_) AddProgress(item->plan().bytes());
      }
      stages_ = publisher_->End(error());
      break;
    case Phase::kEnd:
      return false;
  }
  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  return true;
}

std::optional<Task> SaveJob::NextOfStage() {
  if (stages_.empty() || stages_.front().empty()) return std::nullopt;
  Task task = TakeFront(stages_.front());
  ++running_of_stage_;
  task.finish = [this]() REQUIRES(engine_lock) {
    if (--running_of_stage_ > 0 || stages_.empty() || !stages_.front().empty()) return;
    stages_.pop_front();
    if (IsSyncing())
      stages_.front().resize(std::max<size_t>(publisher_->CountSyncs(), 1),
                             stages_.front().front());
    is_open_ |= phase_ == Phase::kOpen && stages_.empty() && !failed();
    if (phase_ == Phase::kEnd && stages_.empty()) {
      FreeRemovedFiles();
      PrepareStaging();
    }
    if (const std::optional<Error> better_error = publisher_->better_error())
      ReplaceError(*better_error);
  };
  return task;
}

std::optional<Task> SaveJob::NextWrite() {
  if (encoded_.empty() || writing_ == most_writes_) return std::nullopt;
  // A write that copies would take a core from the snapshot, for which the caller is waiting.
  if (!encoded_.front().item->traits().writes_by_dma && !with_caller_.empty() &&
      !has_lacked_staging_)
    return std::nullopt;
  // The batches of each file are queued in its order.
  const auto next = std::ranges::find_if(encoded_, [](const InFlightBatch& flight) {
    return flight.item->traits().takes_any_order ||
           flight.item->outputs.FileOf(flight.place).writes == 0;
  });
  if (next == encoded_.end()) return std::nullopt;
  InFlightBatch flight = std::move(*next);
  encoded_.erase(next);
  OutputFiles::File& file = flight.item->outputs.FileOf(flight.place);
  ++file.writes;
  ++writing_;
  return Task{
      .run = [flight,
              file] { flight.item->Write(*flight.batch, flight.output(), flight.place, file); },
      .finish =
          [this, flight]() REQUIRES(engine_lock) mutable {
            --flight.item->outputs.FileOf(flight.place).writes;
            --writing_;
            CountWritten(flight);
          },
  };
}

std::optional<Task> SaveJob::NextCheck() {
  if (inherited_.empty()) return std::nullopt;
  const MutableBytes buffer = TryTakeTransfer(CheckedFile::kBufferBytes);
  if (buffer.empty()) return std::nullopt;
  return Task{.run = [chunks = TakeFront(inherited_),
                      buffer] { chunks.first->CheckInherited(chunks.second, buffer); },
              .finish =
                  [this, room = buffer]() REQUIRES(engine_lock) mutable {
                    GiveTransfer(room);
                    --unwritten_;
                  }};
}

// The room of a replaced checkpoint is freed after the save has ended. Later saves may need that
// room, so the freeing takes the turn in which saves look up their targets, which comes before
// their writes.
void SaveJob::FreeRemovedFiles() {
  const auto files = std::make_shared<Transaction::RemovedFiles>(publisher_->TakeRemovedFiles());
  if (files->empty()) return;
  const auto job = std::make_shared<CallJob>(Task{.run = [] {}});
  job->order.storage = order.storage;
  job->order.find_target = [files] {
    files->clear();
    return std::string();
  };
  FollowWith(job);
}

// A snapshot that is slowed by fresh pages lets the disk keep up, and so needs fewer than the next,
// quicker one will. Left alone, staging would grow in save after save, each time while the caller
// waits. So once it has grown a second time, the rest of a snapshot's room is made ready
// afterwards.
void SaveJob::PrepareStaging() {
  const size_t before = staging_before_.value_or(0);
  const size_t wanted = result_.written_bytes + result_.written_bytes / 16;
  if (before > 0 && before < staging().touched() && staging().touched() < wanted)
    FollowWith(std::make_shared<StagingJob>(wanted));
}

void SaveJob::ReturnResources() {
  for (const auto& item : items_) item->outputs.GiveBack(staging());
  rooms_.GiveBack(staging());
  for (std::deque<InFlightBatch>* queue : {&staged_, &unchecked_, &encoded_}) {
    for (InFlightBatch& flight : std::exchange(*queue, {})) {
      staging().Give(flight.staging);
      GiveTransfer(flight.transfer);
    }
  }
}

}  // namespace tensorkeep
