#pragma once

#include <string>
#include <variant>

#include "base/bytes.h"

namespace tensorkeep {

// The types that hold other elements exactly.
enum WideType : uint8_t { kFloat, kDouble, kSigned, kUnsigned };

// Bounds say which numbers a dtype can hold, once they are rounded.
struct Bounds {
  // Neither bound fits, and all numbers between them do.
  double below;
  double above;
  // The ends of the range, for a float.
  double lowest = 0;
  double highest = 0;
  bool has_infinity = false;
  bool has_nan = false;

  bool Contains(const Bounds& other) const {
    return below <= other.below && other.above <= above && has_infinity >= other.has_infinity &&
           has_nan >= other.has_nan;
  }
};

// A NumberRange checks numbers of one wide type against a dtype's bounds. Immutable.
class NumberRange {
 public:
  template <typename Wide>
  struct Of {
    Wide first;  // The numbers from `first` to `last` fit.
    Wide last;
    Wide lowest;  // What saturation gives.
    Wide highest;
    bool has_infinity;
    bool has_nan;
  };

  NumberRange(WideType wide, const Bounds& bounds);

  // `numbers` need no alignment.
  bool HoldsAll(const uint8_t* numbers, size_t count) const;
  std::string FirstOutside(const uint8_t* numbers, size_t count) const;

  // `to` may be `from`.
  void Saturate(const uint8_t* from, uint8_t* to, size_t count) const;

 private:
  std::variant<Of<float>, Of<double>, Of<int64_t>, Of<uint64_t>> range_;
};

}  // namespace tensorkeep
