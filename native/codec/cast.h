#pragma once

#include <string_view>

#include "base/bytes.h"

namespace tensorkeep {

// Turns elements of one dtype into another. Immutable, and so thread-safe.
//
// - To a float: rounded once, to nearest even, with subnormals kept. What is too large becomes an
//   infinity; in a float that has none, NaN; and in one that has neither, its largest number.
//   NaN stays NaN, though not its payload, or becomes a zero where there is none.
// - To an integer: a fraction is cut off, what is out of range becomes the nearest end of the
//   range, and NaN becomes 0.
// - To bool: whether it differs from zero, as NaN does.
// - Complex numbers go only to the other complex dtype.
// - GGUF's blocks are only cast from, by way of their float32 values.
class Cast {
 public:
  // By Zarr's names. Throws kInvalidArgument if there is no such cast.
  Cast(std::string_view from, std::string_view to);

  // Of one item: an element, or a block and the elements that it becomes.
  size_t from_size() const { return from_size_; }
  size_t to_size() const { return to_size_; }

  // Whether zero bytes become zero bytes.
  bool keeps_zeros() const { return keeps_zeros_; }

  // Converts `count` items. The two ranges need no alignment, and must not overlap.
  void Run(const uint8_t* from, uint8_t* to, size_t count) const;

 private:
  using Kernel = void (*)(const uint8_t* from, uint8_t* to, size_t count);

  // Into a type that holds the source exactly, and out of that. Either is null if it would copy.
  Kernel widen_ = nullptr;
  Kernel narrow_ = nullptr;
  size_t from_size_ = 0;
  size_t to_size_ = 0;
  bool keeps_zeros_;
  // How many numbers an item has, and how many of them `widen_` takes for one.
  size_t numbers_ = 1;
  size_t widened_together_ = 1;
};

}  // namespace tensorkeep
