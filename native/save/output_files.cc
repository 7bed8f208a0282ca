#include "save/output_files.h"

#include <algorithm>
#include <utility>

namespace tensorkeep {
namespace {

// A buffer is sent as one part, and each request costs as much as sending a few MB.
size_t AmpleBufferBytes(size_t files, size_t budget, uint64_t bytes) {
  return RoundDown(std::min<uint64_t>({16 * kMiB, bytes / 32, budget / 8 / files}), kMiB);
}

}  // namespace

OutputFiles::OutputFiles(size_t files, size_t buffer_bytes, size_t budget, uint64_t bytes)
    : buffer_bytes_(
          buffer_bytes == 0 ? 0 : std::max(buffer_bytes, AmpleBufferBytes(files, budget, bytes))),
      file_count_(buffer_bytes == 0 ? files
                                    : std::clamp<size_t>(budget / 4 / buffer_bytes, 1, files)),
      files_(buffer_bytes == 0 ? file_count_ : 0) {}

void OutputFiles::Borrow(Arena& arena) {
  while (files_.size() < file_count_) {
    const std::optional<MutableBytes> buffer = arena.TryTake(buffer_bytes_);
    if (!buffer) return;
    files_.push_back({*buffer});
  }
}

void OutputFiles::GiveBack(Arena& arena) {
  for (File& file : files_) arena.Give(file.buffer);
}

OutputFiles::Place OutputFiles::Append(size_t size) {
  if (files_.empty()) files_.emplace_back();
  const auto smallest = std::ranges::min_element(files_, {}, &File::size);
  return {static_cast<uint32_t>(smallest - files_.begin()),
          std::exchange(smallest->size, smallest->size + size)};
}

}  // namespace tensorkeep
