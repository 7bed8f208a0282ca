#include <sys/mman.h>
#include <unistd.h>

#include "system/pages.h"

namespace tensorkeep {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

}  // namespace

size_t PageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

MutableBytes Pages::Map(size_t size) {
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  if (start == MAP_FAILED) return {};
#ifdef MADV_DONTFORK
  // Spawning a child would otherwise make all of it copy-on-write, also under direct I/O.
  madvise(start, size, MADV_DONTFORK);
#endif
  return {static_cast<uint8_t*>(start), size};
}

void Pages::Unmap(MutableBytes pages) { munmap(pages.data(), pages.size()); }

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
  WithdrawPages(pages);
  UnpinPages(pages);
#ifdef __linux__
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
#else
  // Elsewhere that advice frees nothing, and new pages in the place of the old ones do.
  mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, kAnonymous | MAP_FIXED, -1, 0);
#endif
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
