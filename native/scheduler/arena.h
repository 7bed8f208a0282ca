#pragma once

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

  // Nothing if no free piece is large enough. Throws kLimit if the system has no address space.
  std::optional<MutableBytes> TryTake(size_t size);

  // Takes back what TryTake returned, and empties the caller's span. An empty span is ignored.
  void Give(MutableBytes& piece);

  // Has the system provide the first pages now, on so many new threads. Nothing may be lent.
  void Touch(size_t size, size_t threads, const std::vector<size_t>& cores);

  // Gives up all pages; the system gets them when the result is destroyed. Nothing may be lent.
  Pages Trim();

  bool Owns(Bytes piece) const {
    return std::less_equal()(memory_.data(), piece.data()) &&
           std::less()(piece.data(), memory_.data() + memory_.size());
  }
  MutableBytes touched_pages() const { return memory_.first(touched_); }
  size_t capacity() const { return capacity_; }
  size_t lent() const { return lent_; }
  size_t touched() const { return touched_; }  // An upper bound on what is resident.

 private:
  size_t capacity_;
  Pages pages_;
  MutableBytes memory_;            // Those pages, or borrowed ones.
  std::map<size_t, size_t> free_;  // Offset to size. No two are adjacent.
  size_t lent_ = 0;
  size_t touched_ = 0;
};

}  // namespace tensorkeep
