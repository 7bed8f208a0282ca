#include "save/save_job.h"

#include <algorithm>
#include <utility>

#include "save/cluster_publisher.h"

namespace tensorkeep {
namespace {

template <typename T>
T TakeFront(std::deque<T>& queue) {
  T front = std::move(queue.front());
  queue.pop_front();
  return front;
}

// Readers keep every data file open, so a large cluster makes fewer for each process.
size_t FileCount(const SavePlan& plan, const SaveRequest& request, const Settings& settings) {
  const size_t most = std::clamp<size_t>(256 / plan.ranks().size(), 1, settings.io_threads());
  return std::clamp<size_t>(plan.written_bytes() / request.min_bytes_per_file, 1, most);
}

}  // namespace

SaveJob::SaveJob(Storage& storage, SaveRequest request, const Settings& settings)
    : request_(std::move(request)), held_has_arrived_(!request_.late) {
  for (ItemRequest& item : std::exchange(request_.items, {})) {
    for (const auto& [array, memories] : item.sources.shards) {
      for (const std::shared_ptr<Memory>& memory : memories)
        Claim(memory ? memory->device() : nullptr);
    }
    // A small file touches little of the buffer that it allocates.
    const size_t buffer = item.plan->written_bytes() < kMiB ? 0 : storage.write_buffer_bytes();
    OutputFiles outputs(FileCount(*item.plan, request_, settings), buffer, settings.memory_budget);
    items_.push_back(std::make_unique<ItemSave>(storage, std::move(item), std::move(outputs),
                                                !request_.run || request_.incremental));
    for (const Batch& batch : items_.back()->plan().batches())
      (batch.held ? held_ : waiting_).push_back({items_.back().get(), &batch});
  }
  unwritten_ = waiting_.size() + held_.size();
  const Publisher::Save save{storage, request_, items_, result_};
  publisher_ = request_.cluster ? NewClusterPublisher(save, *request_.cluster)
                                : std::make_unique<LocalPublisher>(save);
}

std::optional<Task> SaveJob::Next(Lane lane, Resources& resources) {
  // Before the snapshots fill the room.
  if (!failed() && unwritten_ > 0) {
    for (const auto& item : items_) item->outputs.Borrow(resources.staging);
  }
  if (lane == Lane::kIo) return NextIo(resources);
  if (failed()) return std::nullopt;
  return lane == Lane::kCopy ? NextCopy(resources) : NextEncode(resources);
}

std::optional<Task> SaveJob::NextCopy(Resources& resources) {
  if (waiting_.empty()) return std::nullopt;
  if (const Batch& batch = *waiting_.front().batch;
      batch.role == ChunkRole::kCheck && !batch.on_devices) {
    InFlightBatch flight = TakeFront(waiting_);
    return Task{.run = [flight] { flight.item->Check(*flight.batch); },
                .finish =
                    [this, &resources, flight]() mutable {
                      CountLeftCaller(*flight.item);
                      CountWritten(flight, resources);
                    },
                .uses_caller_memory = true};
  }
  const std::optional<MutableBytes> staging =
      resources.staging.TryTake(waiting_.front().batch->staged_bytes);
  if (!staging) return std::nullopt;
  InFlightBatch flight = TakeFront(waiting_);
  flight.staging = flight.snapshot = *staging;
  return CopyTask(flight);
}

Task SaveJob::CopyTask(InFlightBatch flight) {
  const size_t cores = flight.item->snapshot->CopiesByDma(*flight.batch) ? 0 : 1;
  copying_ += cores;
  Task task{.uses_caller_memory = true};
  if (flight.batch->on_devices) {
    task.start = [flight](const Fence& fence) {
      flight.item->snapshot->StartCopyFromDevices(*flight.batch, flight.snapshot, fence);
    };
  } else {
    task.run = [flight] { flight.item->snapshot->CopyFromHost(*flight.batch, flight.snapshot); };
  }
  task.finish = [this, flight, cores] {
    copying_ -= cores;
    CountLeftCaller(*flight.item);
    // One that holds transfer memory must not wait behind one that needs some.
    staged_.insert(flight.transfer.empty() ? staged_.end() : staged_.begin(), flight);
  };
  return task;
}

void SaveJob::CountLeftCaller(ItemSave& item) {
  result_.pinning_refused |= item.snapshot->pinning_refused();
  if (--item.batches_with_caller == 0) item.snapshot.reset();
}

std::deque<SaveJob::InFlightBatch>* SaveJob::QueueToEncode() {
  // What a step can inherit is known only once it has begun. And buffers that waited for another
  // process could be those that an earlier save needs before that process goes on.
  if ((request_.run || request_.cluster) && target_.empty()) return nullptr;
  if (!staged_.empty() && !staged_.front().transfer.empty()) return &staged_;
  // Copies go first, so a batch that is still with the caller has found staging full.
  if (!waiting_.empty()) return &waiting_;
  // Encoding could take the core of one of the last copies, for which the caller is waiting.
  if (copying_ > 0) return nullptr;
  if (!staged_.empty()) return &staged_;
  return held_has_arrived_ && !held_.empty() ? &held_ : nullptr;
}

std::optional<Task> SaveJob::NextEncode(Resources& resources) {
  std::deque<InFlightBatch>* const queue = QueueToEncode();
  if (queue == nullptr) return std::nullopt;
  const bool direct = queue == &waiting_;
  const bool in_place = queue != &staged_;
  const Batch& batch = *queue->front().batch;
  const size_t encoded = RoundUp(batch.encoded_bytes, kDirectAlignment);
  if (queue->front().transfer.empty()) {
    const size_t extra = batch.on_devices ? batch.staged_bytes : batch.scratch_bytes;
    const std::optional<MutableBytes> transfer =
        resources.transfer.TryTake(encoded + (in_place ? extra : 0));
    if (!transfer) return std::nullopt;
    queue->front().transfer = *transfer;
  }
  const auto flight = std::make_shared<InFlightBatch>(TakeFront(*queue));
  if (direct && batch.on_devices) {
    flight->snapshot = flight->transfer.subspan(encoded);
    return CopyTask(*flight);
  }
  return Task{
      .run =
          [this, flight] {
            flight->size = flight->item->Encode(*flight->batch, flight->snapshot, flight->transfer,
                                                request_.level);
          },
      .finish =
          [this, &resources, flight, in_place] {
            if (in_place) CountLeftCaller(*flight->item);
            resources.staging.Give(flight->staging);
            if (flight->size == 0) return CountWritten(*flight, resources);
            encoded_.push_back(*flight);
          },
      .uses_caller_memory = direct,
  };
}

void SaveJob::CountWritten(InFlightBatch& flight, Resources& resources) {
  resources.transfer.Give(flight.transfer);
  --unwritten_;
  if (!failed()) AddProgress(flight.batch->array_bytes);
}

std::optional<Task> SaveJob::NextIo(Resources& resources) {
  if (failed() && phase_ < Phase::kEnd) {
    stages_.clear();
    phase_ = Phase::kCommit;
  } else if (request_.late && !failed()) {
    return Task{.start = [late = std::exchange(request_.late, nullptr)](
                             const Fence& fence) { late->Await(fence); },
                .finish = [this] { held_has_arrived_ = true; }};
  }
  while (stages_.empty() && TryNextPhase(resources)) {
  }
  return phase_ == Phase::kWrite ? NextWrite(resources) : NextOfStage();
}

bool SaveJob::TryNextPhase(Resources& resources) {
  switch (phase_) {
    case Phase::kQueue: {
      const auto is_of_run = [&](const SaveJob& earlier) {
        return earlier.request_.run == request_.run;
      };
      if (request_.run && FollowsSave(resources, is_of_run)) return false;
      result_.until_begun = age();
      stages_ = publisher_->Open();
      break;
    }
    case Phase::kOpen:
      break;
    case Phase::kWrite:
      if (unwritten_ > 0 || !held_has_arrived_) return false;
      result_.until_written = age();
      stages_ = publisher_->Close();
      break;
    case Phase::kClose: {
      for (const auto& item : items_) item->outputs.GiveBack(resources.staging);
      // Saves to one place commit in the order of their calls, however each spelt the path. In a
      // cluster, the primary sees to that.
      const auto may_be_same = [&](const SaveJob& earlier) {
        if (earlier.IsFollower()) return false;
        return earlier.target_.empty() ? !earlier.request_.run : earlier.target_ == target_;
      };
      if (!IsFollower() && FollowsSave(resources, may_be_same)) return false;
      stages_ = publisher_->Commit();
      break;
    }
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
  task.finish = [this] {
    if (--running_of_stage_ > 0 || stages_.empty() || !stages_.front().empty()) return;
    stages_.pop_front();
    if (phase_ == Phase::kOpen && stages_.empty() && !failed()) target_ = publisher_->target();
    if (const std::optional<Error> verdict = publisher_->verdict()) ReplaceError(*verdict);
  };
  return task;
}

std::optional<Task> SaveJob::NextWrite(Resources& resources) {
  if (encoded_.empty() || !encoded_.front().item->outputs.HasIdle()) return std::nullopt;
  InFlightBatch flight = TakeFront(encoded_);
  const OutputFiles::Output output = flight.item->outputs.Take();
  return Task{
      .run =
          [flight, output] {
            flight.item->Write(*flight.batch, flight.transfer.first(flight.size), output);
          },
      .finish =
          [this, &resources, flight, output]() mutable {
            flight.item->outputs.Put(output);
            CountWritten(flight, resources);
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
  for (const auto& item : items_) item->outputs.GiveBack(resources.staging);
  for (std::deque<InFlightBatch>* flights : {&staged_, &encoded_}) {
    for (InFlightBatch& flight : std::exchange(*flights, {})) {
      resources.staging.Give(flight.staging);
      resources.transfer.Give(flight.transfer);
    }
  }
}

}  // namespace tensorkeep
