#include "scheduler/arena.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "system/thread.h"

namespace tensorkeep {

std::optional<MutableBytes> Arena::TryTake(size_t size, size_t wanted) {
  std::optional<MutableBytes> piece = TryTakeFree(size, wanted);
  while (!piece && size <= capacity() && reclaim && reclaim()) piece = TryTakeFree(size, wanted);
  return piece;
}

std::optional<MutableBytes> Arena::TryTakeFree(size_t size, size_t wanted) {
  if (const auto piece = reserve_ ? reserve_->TryTake(size, wanted) : std::nullopt) return piece;
  size = RoundUp(std::max<size_t>(size, 1), kGranule);
  if (size > capacity_) return std::nullopt;
  // Under `ulimit -v` or strict overcommit, less will do: saves stream through what there is.
  while (memory_.empty()) {
    pages_ = Pages(capacity_);
    memory_ = pages_.bytes();
    if (!memory_.empty()) {
      free_ = {{0, capacity_}};
      OfferPages(memory_);
    } else if (capacity_ >= 32 * kMiB) {
      capacity_ = RoundDown(capacity_ / 2, kGranule);
    } else {
      throw Error(Code::kLimit, "the system has no memory for the engine's buffers");
    }
  }
  const auto fit = std::ranges::find_if(free_, [&](const auto& run) { return run.second >= size; });
  if (fit == free_.end()) return std::nullopt;
  const auto [offset, room] = *fit;
  size = std::clamp(RoundUp(wanted, kGranule), size, room);
  if (room > size) free_.emplace(offset + size, room - size);
  free_.erase(fit);
  lent_ += size;
  touched_ = std::max(touched_, offset + size);
  return memory_.subspan(offset, size);
}

void Arena::Give(MutableBytes& piece) {
  if (piece.empty()) return;
  if (reserve_ && reserve_->Owns(piece)) return reserve_->Give(piece);
  lent_ -= piece.size();
  auto run = free_.emplace(piece.data() - memory_.data(), piece.size()).first;
  piece = {};
  const auto absorb_next = [&](auto first) {
    const auto next = std::next(first);
    if (next == free_.end() || first->first + first->second != next->first) return;
    first->second += next->second;
    free_.erase(next);
  };
  absorb_next(run);
  if (run != free_.begin()) absorb_next(std::prev(run));
}

void Arena::Reserve(size_t size, size_t threads, const std::vector<size_t>& cores) {
  reserve_ = std::make_unique<Arena>(std::min(RoundUp(size, kGranule), capacity_));
  MutableBytes piece = reserve_->TryTake(1, reserve_->capacity_).value_or(MutableBytes());
  capacity_ -= piece.size();
  // Interleaved, so that the pages are spread over the memory nodes that the threads run on.
  constexpr size_t kStripe = 2 * kMiB;
  const auto touch = [&](size_t stripe) {
    const size_t end = std::min((stripe + 1) * kStripe, piece.size());
    for (size_t at = stripe * kStripe; at < end; at += kGranule) piece[at] = 0;
  };
  ParallelFor(RoundUp(piece.size(), kStripe) / kStripe, threads, touch, cores);
  Give(piece);
}

MutableBytes Arena::TouchUpTo(size_t size) {
  const size_t more = RoundDown(size - std::min(size, touched()), kGranule);
  const MutableBytes pages = memory_.subspan(touched_, std::min(more, memory_.size() - touched_));
  touched_ += pages.size();
  return pages;
}

Pages Arena::Trim() {
  free_.clear();
  touched_ = 0;
  memory_ = {};
  return std::exchange(pages_, Pages());
}

}  // namespace tensorkeep
