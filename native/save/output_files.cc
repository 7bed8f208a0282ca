#include "save/output_files.h"

#include <algorithm>
#include <utility>

namespace tensorkeep {

OutputFiles::OutputFiles(size_t files, size_t buffer_bytes, size_t budget)
    : buffer_bytes_(buffer_bytes),
      file_count_(buffer_bytes == 0 ? files
                                    : std::clamp<size_t>(budget / 4 / buffer_bytes, 1, files)) {
  while (buffer_bytes == 0 && opened_ < file_count_) Put({opened_++});
}

void OutputFiles::Borrow(Arena& arena) {
  while (opened_ < file_count_) {
    const std::optional<MutableBytes> buffer = arena.TryTake(buffer_bytes_);
    if (!buffer) return;
    borrowed_.push_back(*buffer);
    Put({opened_++, *buffer});
  }
}

void OutputFiles::GiveBack(Arena& arena) {
  for (MutableBytes& buffer : std::exchange(borrowed_, {})) arena.Give(buffer);
}

OutputFiles::Output OutputFiles::Take() {
  if (idle_.empty()) return {opened_++};
  const Output output = idle_.front();
  idle_.pop_front();
  return output;
}

}  // namespace tensorkeep
