#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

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

void PopulatePages([[maybe_unused]] MutableBytes pages) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE.
  const size_t head = reinterpret_cast<uintptr_t>(pages.data()) % PageSize();
  if (!pages.empty()) madvise(pages.data() - head, head + pages.size(), kPopulateWrite);
#endif
}

void DiscardPages(MutableBytes pages) {
  WithdrawPages(pages);
  UnpinPages(pages);
#ifdef __linux__
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
#else
  // Elsewhere that advice frees nothing, and new pages in the place of the old ones do.
  ReplacePages(pages);
#endif
}

void ReplacePages(MutableBytes pages) {
  // A refusal, at the system's limit of mappings, leaves the old pages until the range is unmapped.
  static_cast<void>(
      mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, kAnonymous | MAP_FIXED, -1, 0));
}

void AdviseHugePages([[maybe_unused]] MutableBytes pages) {
#ifdef MADV_HUGEPAGE
  if (!pages.empty()) madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
#endif
}

void MakeHugePage([[maybe_unused]] uint8_t* start) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which ignores the setting below.
  static const bool is_allowed = [] {
    std::array<char, 64> setting{};
    const int file = open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    const bool is_read = read(file, setting.data(), setting.size() - 1) > 0;
    close(file);
    return is_read && std::strstr(setting.data(), "[never]") == nullptr;
  }();
  std::array<unsigned char, kHugePage / (4 * kKiB)> states{};
  if (!is_allowed || mincore(start, kHugePage, states.data()) != 0) return;
  const auto touched =
      std::ranges::count_if(states, [](unsigned state) { return (state & 1) != 0; });
  if (static_cast<size_t>(touched) * PageSize() < kHugePage / 2)
    madvise(start, kHugePage, kCollapse);
#endif
}

}  // namespace tensorkeep
