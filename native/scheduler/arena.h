#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "system/pages.h"

namespace tensorkeep {

// A fixed amount of memory that is lent out in page-aligned pieces, again and again. Copying into
// pages that were used before is many times faster than into fresh ones, so the lowest free
// address is always lent first. For the same reason a GPU's driver may lock them. Not thread-safe.
class Arena {
 public:
  static constexpr size_t kGranule = 4096;

  // Takes no memory yet.
  explicit Arena(size_t capacity = 0) : capacity_(RoundDown(capacity, kGranule)) {}

  // Lends out memory that stays its caller's.
  explicit Arena(MutableBytes borrowed)
      : capacity_(borrowed.size()), memory_(borrowed), free_{{0, capacity_}} {}

  // At least `size` bytes, and up to `wanted` if the same free piece has them. Nothing if no free
  // piece is large enough. Throws kLimit if the system has no address space.
  std::optional<MutableBytes> TryTake(size_t size, size_t wanted = 0);

  // Takes back what TryTake returned, or whole granules of that, and empties the caller's span. An
  // empty span is ignored.
  void Give(MutableBytes& piece);

  // Has the system provide `size` bytes now, on so many new threads. They are lent first, and never
  // trimmed. Call it at most once, and before anything is lent.
  void Reserve(size_t size, size_t threads, const std::vector<size_t>& cores);

  // Counts so many bytes as touched, the reserve's among them, and returns the pages that are new
  // to that.
  MutableBytes TouchUpTo(size_t size);

  // Gives up all other pages; the system gets them when the result is destroyed. Nothing may be
  // lent.
  Pages Trim();

  bool Owns(Bytes piece) const {
    return std::less_equal()(memory_.data(), piece.data()) &&
           std::less()(piece.data(), memory_.data() + memory_.size());
  }
  MutableBytes reserved_pages() const { return reserve_ ? reserve_->memory_ : MutableBytes(); }
  size_t capacity() const { return capacity_ + reserved_pages().size(); }
  size_t lent() const { return lent_ + (reserve_ ? reserve_->lent_ : 0); }
  // An upper bound on what is resident, but for the pages that a GPU's driver has locked ahead.
  size_t touched() const { return touched_ + reserved_pages().size(); }

  // Called when a request does not fit. It gives a piece back, or returns false if it has none.
  std::function<bool()> reclaim;

 private:
  std::optional<MutableBytes> TryTakeFree(size_t size, size_t wanted);

  // The reserve is a mapping of its own, since a GPU's driver has to let go of pages that are
  // freed.
  std::unique_ptr<Arena> reserve_;
  size_t capacity_;
  Pages pages_;
  MutableBytes memory_;            // `pages_`, or borrowed pages.
  std::map<size_t, size_t> free_;  // Offset to size. No two are adjacent.
  size_t lent_ = 0;
  size_t touched_ = 0;
};

}  // namespace tensorkeep
