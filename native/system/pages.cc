#include "system/pages.h"

#include <sys/mman.h>

#include <utility>

namespace tensorkeep {

Pages::Pages(size_t size) {
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  bytes_ = {static_cast<uint8_t*>(start), size};
  AdviseHugePages(bytes_);
#ifdef MADV_DONTFORK
  // Spawning a child would otherwise make all of it copy-on-write, also under direct I/O.
  madvise(start, size, MADV_DONTFORK);
#endif
}

Pages::Pages(Pages&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

bool PinPages(MutableBytes pages) {
#ifdef MLOCK_ONFAULT
  // Each page as it is first touched, so that the caller does not wait for all of them now.
  return mlock2(pages.data(), pages.size(), MLOCK_ONFAULT) == 0;
#else
  return mlock(pages.data(), pages.size()) == 0;
#endif
}

void UnpinPages(MutableBytes pages) { munlock(pages.data(), pages.size()); }

void DiscardPages(MutableBytes pages) {
  UnpinPages(pages);
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
}

void AdviseHugePages([[maybe_unused]] MutableBytes range) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 * kMiB;
  const size_t head = -reinterpret_cast<uintptr_t>(range.data()) % kHugePage;
  if (range.size() < head + kHugePage) return;
  madvise(range.data() + head, RoundDown(range.size() - head, kHugePage), MADV_HUGEPAGE);
#endif
}

}  // namespace tensorkeep
