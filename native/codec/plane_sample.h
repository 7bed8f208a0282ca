#pragma once

#include "base/bytes.h"

namespace tensorkeep {

// What a small sample says about one byte plane.
struct PlaneSample {
  // Some byte values are so much commoner than others that Huffman coding pays.
  bool skewed = false;
  // It holds long runs of one value, which noise never does.
  bool has_runs = false;
};

// Samples plane `plane` of the elements in `block`, which are `width` bytes each and not shuffled.
PlaneSample SamplePlane(Bytes block, size_t width, size_t plane);

}  // namespace tensorkeep
