#include "restore/read_job.h"

#include <utility>

#include "storage/files.h"

namespace tensorkeep {

bool TryToReadCached(const ReadRequest& request, Engine& engine) {
  if (request.targets.size() != 1) return false;
  const ReadTarget& target = request.targets[0];
  if (target.shards.size() != 1 || target.shards[0].memory->size() > kReadAheadBytes) return false;
  try {
    ReadPlan plan(*request.checkpoint, {request.cache.owner, /*reads_ahead=*/true});
    plan.AddArray(target);
    std::vector<ChunkCache::Key> keys;
    for (const Piece& piece : plan.pieces()) {
      // Any other chunk than a plain one would be rearranged as a whole, which takes too long here.
      if (!piece.cached.is_wanted || !piece.part.type->codec.IsPlain()) return false;
      keys.push_back(piece.KeyFor(request.cache.owner));
    }
    Uploads none;
    return engine.UseCached(keys, [&](size_t i, const uint8_t* bytes) {
      Deliver(plan.pieces()[i].part, bytes, target, none);
    });
  } catch (const Error&) {
    return false;
  }
}

ReadJob::ReadJob(ReadRequest request) : past_damage_(request.past_damage) {
  const ArrayIndex& index = request.checkpoint->index;
  order.storage = request.checkpoint->files->storage();
  for (const ReadTarget& target : request.targets) {
    order.bytes += index.types.at(index.arrays.at(target.array).type).grid.array_bytes();
    for (const Shard& shard : target.shards) order.ClaimToWrite(*shard.memory);
  }
  work_ = std::make_shared<Work>(Work{std::move(request)});
}

bool ReadJob::Finished() const {
  if (!work_ || failed() || (!damage_.empty() && !past_damage_)) return true;
  return planned_ && to_compare_.empty() && to_start_.empty() && to_read_.empty() &&
         to_decode_.empty() && running() == 0;
}

std::optional<Task> ReadJob::Next(Lane lane) {
  if (Finished() || lane == Lane::kCopy) return std::nullopt;
  if (!planned_) {
    if (lane != Lane::kCompute || std::exchange(planning_, true)) return std::nullopt;
    return Task{.run = [work = work_.get()] { work->Plan(); },
                .finish =
                    [this]() REQUIRES(engine_lock) {
                      planned_ = true;
                      for (Extent& extent : work_->extents) QueueExtent(extent);
                      // The chunks that this read adds must not evict those that it is yet to use.
                      if (work_->request.cache.owner != 0) FindCached(work_->plan.pieces());
                    },
                .uses_caller_memory = true};
  }
  StartCachedExtents();
  if (lane == Lane::kIo) return NextRead();
  if (to_decode_.empty()) return NextCompare();
  Extent& extent = *to_decode_.front();
  to_decode_.pop_front();
  const auto decode = [&extent, &pages = work_->pages](const Fence& fence) {
    Uploads uploads;
    extent.Decode(uploads, pages);
    uploads.Start(fence);
  };
  return Task{.start = decode,
              .finish = [this, &extent]() REQUIRES(engine_lock) { AdvanceExtent(extent); },
              .uses_caller_memory = true};
}

// The extent has no memory.
void ReadJob::QueueExtent(Extent& extent) {
  if (extent.next() == Extent::Step::kDone) return;
  (extent.next() == Extent::Step::kCompare ? to_compare_ : to_start_).push_back(&extent);
}

std::optional<Task> ReadJob::NextCompare() {
  if (to_compare_.empty()) return std::nullopt;
  Extent& extent = *to_compare_.front();
  to_compare_.pop_front();
  return Task{.run = [&extent] { extent.Compare(); },
              .finish = [this, &extent]() REQUIRES(engine_lock) { QueueExtent(extent); },
              .uses_caller_memory = true};
}

std::optional<Task> ReadJob::NextRead() {
  if (to_read_.empty()) {
    if (to_start_.empty()) return std::nullopt;
    Extent& fresh = *to_start_.front();
    fresh.memory = TryTakeTransfer(fresh.memory_needed());
    if (fresh.memory.empty()) return std::nullopt;
    to_read_.push_back(&fresh);
    to_start_.pop_front();
    for (Piece& piece : fresh.pieces()) {
      if (piece.cached.is_wanted && piece.cached.entry == nullptr)
        piece.cached.entry =
            cache().Insert(piece.KeyFor(work_->request.cache.owner), piece.part.size);
    }
  }
  Extent& extent = *to_read_.front();
  to_read_.pop_front();
  const bool decodes = extent.IsQuickToDecode();
  const auto read = [&extent, decodes, &pages = work_->pages] {
    extent.Read();
    Uploads none;
    if (decodes) extent.Decode(none, pages);
  };
  return Task{.run = read,
              .finish = [this, &extent]() REQUIRES(engine_lock) { AdvanceExtent(extent); },
              .uses_caller_memory = decodes};
}

void ReadJob::FindCached(std::span<Piece> pieces) {
  for (Piece& piece : pieces) {
    if (!piece.cached.is_wanted || piece.cached.entry != nullptr) continue;
    piece.cached.entry = cache().Lookup(piece.KeyFor(work_->request.cache.owner));
    piece.cached.is_filled = piece.cached.entry != nullptr;
  }
}

void ReadJob::ReleaseCached(std::span<Piece> pieces) {
  for (Piece& piece : pieces) {
    if (ChunkCache::Entry* const entry = std::exchange(piece.cached.entry, nullptr))
      cache().Release(*entry, piece.cached.is_filled);
  }
}

// Another read may have brought a chunk into the cache since this one was planned.
void ReadJob::StartCachedExtents() {
  for (; work_->request.cache.owner != 0 && !to_start_.empty(); to_start_.pop_front()) {
    Extent& extent = *to_start_.front();
    FindCached(extent.pieces());
    if (!extent.TryToSkipRead()) return;
    to_decode_.push_back(&extent);
  }
}

void ReadJob::AdvanceExtent(Extent& extent) {
  AddProgress(std::exchange(extent.bytes_done, 0));
  for (const Damage& damage : std::exchange(extent.damage, {})) {
    if (!damage.array || damaged_arrays_.insert(*damage.array).second) damage_.push_back(damage);
  }
  if (extent.next() == Extent::Step::kDone) {
    if (work_->request.cache.owner != 0) ReleaseCached(extent.pieces());
    return GiveTransfer(extent.memory);
  }
  (extent.next() == Extent::Step::kRead ? to_read_ : to_decode_).push_back(&extent);
}

void ReadJob::ReturnResources() {
  for (Extent* extent : std::exchange(to_read_, {})) GiveTransfer(extent->memory);
  for (Extent* extent : std::exchange(to_decode_, {})) GiveTransfer(extent->memory);
  if (work_ && work_->request.cache.owner != 0) ReleaseCached(work_->plan.pieces());
  if (work_) Discard(std::move(work_));
}

void ReadJob::Work::Plan() {
  const ArrayIndex& index = request.checkpoint->index;
  std::vector<MutableBytes> fresh;
  for (const ReadTarget& target : request.targets) {
    plan.AddArray(target);
    if (!request.fresh_targets) continue;
    for (const Shard& shard : target.shards) {
      if (!shard.memory->device() && shard.memory->address() != nullptr)
        fresh.emplace_back(shard.memory->address(), shard.memory->size());
    }
    if (target.data != nullptr) {
      const ChunkGrid& grid = index.types[index.arrays[target.array].type].grid;
      const size_t item_size = target.ItemSizeOf(grid);
      fresh.emplace_back(target.data, grid.whole().Elements() * item_size);
    }
  }
  pages = FreshPages(std::move(fresh));
  extents = plan.GroupIntoExtents();
}

}  // namespace tensorkeep
