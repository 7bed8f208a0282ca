#include "restore/read_job.h"

#include <utility>

namespace tensorkeep {

ReadJob::ReadJob(ReadRequest request) : request_(std::move(request)) {
  for (const ReadTarget& target : request_.targets) {
    for (const Shard& shard : target.shards) Claim(shard.memory->device());
  }
}

bool ReadJob::Finished() const {
  if (failed() || (!damage_.empty() && !request_.past_damage)) return true;
  return planned_ && next_extent_ >= extents_.size() && to_read_.empty() && to_decode_.empty() &&
         running() == 0;
}

std::optional<Task> ReadJob::Next(Lane lane, Resources& resources) {
  if (Finished() || lane == Lane::kCopy) return std::nullopt;
  if (!planned_) {
    if (lane != Lane::kCompute || std::exchange(planning_, true)) return std::nullopt;
    return Task{.run = [this] { Plan(); },
                .finish = [this] { planned_ = true; },
                .uses_caller_memory = true};
  }
  if (lane == Lane::kIo) return NextRead(resources);
  if (to_decode_.empty()) return std::nullopt;
  Extent& extent = *to_decode_.front();
  to_decode_.pop_front();
  return Task{.run = [&extent] { extent.Decode(); },
              .finish = [this, &extent, &resources] { MoveOn(extent, resources); },
              .uses_caller_memory = true};
}

std::optional<Task> ReadJob::NextRead(Resources& resources) {
  if (to_read_.empty()) {
    if (next_extent_ == extents_.size()) return std::nullopt;
    Extent& fresh = extents_[next_extent_];
    fresh.memory = resources.transfer.TryTake(fresh.memory_needed()).value_or(MutableBytes());
    if (fresh.memory.empty()) return std::nullopt;
    to_read_.push_back(&extents_[next_extent_++]);
  }
  Extent& extent = *to_read_.front();
  to_read_.pop_front();
  return Task{.run = [&extent] { extent.Read(); },
              .finish = [this, &extent, &resources] { MoveOn(extent, resources); }};
}

void ReadJob::MoveOn(Extent& extent, Resources& resources) {
  AddProgress(std::exchange(extent.bytes_done, 0));
  for (const Damage& damage : std::exchange(extent.damage, {})) {
    if (damage.array && array_is_damaged_[*damage.array]) continue;
    if (damage.array) array_is_damaged_[*damage.array] = true;
    damage_.push_back(damage);
  }
  if (extent.next() == Extent::Step::kDone) return resources.transfer.Give(extent.memory);
  (extent.next() == Extent::Step::kRead ? to_read_ : to_decode_).push_back(&extent);
}

void ReadJob::LetGo(Resources& resources) {
  for (std::deque<Extent*>* waiting : {&to_read_, &to_decode_}) {
    for (Extent* extent : std::exchange(*waiting, {})) resources.transfer.Give(extent->memory);
  }
  extents_.clear();
  plan_.reset();
  request_.checkpoint.reset();
  request_.targets.clear();
}

void ReadJob::Plan() {
  const ArrayIndex& index = request_.checkpoint->index;
  array_is_damaged_.resize(index.arrays.size());
  ReadPlan& plan = plan_.emplace(*request_.checkpoint);
  for (const ReadTarget& target : request_.targets) {
    const ArrayType& type = request_.types[index.arrays[target.array].document];
    plan.AddArray(type, target);
    if (request_.fresh_targets && target.data != nullptr) {
      const size_t item_size = target.cast ? target.cast->to_size() : type.grid.item_size();
      AdviseHugePages({target.data, type.grid.whole().Elements() * item_size});
    }
  }
  extents_ = plan.GroupIntoExtents();
}

}  // namespace tensorkeep
