#pragma once

#include <vector>

#include "device/cuda/context.h"

namespace tensorkeep::cuda {

// Copies that do not depend on one another, within a GPU or between it and pinned memory. A call of
// the driver takes longer than a small copy, so they go in one where the driver has such a call.
class CopyList {
 public:
  static bool HasBatchCall() { return Driver::Get().api.MemcpyBatchAsync != nullptr; }

  void Add(Pointer to, Pointer from, size_t size);
  size_t size() const { return sizes_.size(); }

  // On a stream from NewStream. If this throws, some may have started.
  void Start(const Context& context, StreamHandle stream);

 private:
  std::vector<Pointer> to_;
  std::vector<Pointer> from_;
  std::vector<size_t> sizes_;
};

}  // namespace tensorkeep::cuda
