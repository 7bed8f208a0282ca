#include "device/cuda/copy_list.h"

namespace tensorkeep::cuda {

void CopyList::Add(Pointer to, Pointer from, size_t size) {
  to_.push_back(to);
  from_.push_back(from);
  sizes_.push_back(size);
}

void CopyList::Start(const Context& context, StreamHandle stream) {
  CopyAttributes attributes;
  size_t first = 0;
  if (size() > 1 && HasBatchCall() &&
      context.Try(&Api::MemcpyBatchAsync, to_.data(), from_.data(), sizes_.data(), size(),
                  &attributes, &first, size_t{1}, stream) == Result::kSuccess) {
    return;
  }
  // Also after a batch that was refused: a copy that is made twice does no harm.
  for (size_t i = 0; i < size(); ++i)
    context.Call("copy memory", &Api::MemcpyAsync, to_[i], from_[i], sizes_[i], stream);
}

}  // namespace tensorkeep::cuda
