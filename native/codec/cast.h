#pragma once

#include <optional>
#include <string_view>

#include "base/bytes.h"
#include "codec/number_range.h"

namespace tensorkeep {

// Turns elements of one dtype into another. Immutable, and so thread-safe.
//
// - To a float: rounded once, to nearest even, with subnormals kept. NaN stays NaN, though not its
//   payload.
// - To an integer: a fraction is cut off.
// - To bool: whether it differs from zero, as NaN does.
// - Complex numbers go only to the other complex dtype.
// - GGUF's blocks are only cast from, by way of their float32 values.
//
// A number that is out of the target's range is an error, as is a NaN or an infinity that the
// target lacks. A cast that saturates gives the nearest end of the range instead, and a zero for
// such a NaN.
class Cast {
 public:
  // The dtypes go by Zarr's names. Throws kInvalidArgument if there is no such cast.
  Cast(std::string_view from, std::string_view to, bool saturates = false);

  // The sizes of one item: an element, or a block and the elements that it becomes.
  size_t from_size() const { return from_size_; }
  size_t to_size() const { return to_size_; }

  std::string_view to_name() const { return to_name_; }

  // Whether zero bytes become zero bytes.
  bool keeps_zeros() const { return keeps_zeros_; }

  // Converts `count` items. The two ranges need no alignment, and must not overlap.
  // Throws kLimit for a number that does not fit, and may have written others by then.
  void Run(const uint8_t* from, uint8_t* to, size_t count) const;

 private:
  using Kernel = void (*)(const uint8_t* from, uint8_t* to, size_t count);

  // Checks numbers of the wide type, and returns them, or their saturated copies in `room`.
  const uint8_t* Fit(const uint8_t* wide, size_t count, uint8_t* room) const;

  // Into a type that holds the source exactly, and out of that. Either is null if it would copy.
  Kernel widen_ = nullptr;
  Kernel narrow_ = nullptr;
  std::optional<NumberRange> range_;  // The target's, unless it holds all of the source's.
  std::string_view to_name_;
  bool saturates_;
  size_t from_size_ = 0;
  size_t to_size_ = 0;
  bool keeps_zeros_;
  // How many numbers an item has, and how many of them `widen_` takes for one.
  size_t numbers_ = 1;
  size_t widened_together_ = 1;
};

}  // namespace tensorkeep
