#include "system/pages.h"
#include "base/mutex.h"

#include <sys/mman.h>

#include <map>
#include <utility>

namespace tensorkeep {
namespace {

struct Offer {
  MutableBytes pages;
  std::shared_ptr<void> taken;
};

struct Offers {
  Mutex mutex;
  std::map<const uint8_t*, Offer, std::greater<>> by_start GUARDED_BY(mutex);
};

// Never destroyed, since threads go on while the process exits.
Offers& AllOffers() {
  static auto* const offers = new Offers;
  return *offers;
}

}  // namespace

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
  if (bytes_.empty()) return;
  WithdrawPages(bytes_);
  munmap(bytes_.data(), bytes_.size());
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

void OfferPages(MutableBytes pages) {
  Offers& offers = AllOffers();
  const MutexLock lock(offers.mutex);
  offers.by_start.emplace(pages.data(), Offer{pages, nullptr});
}

void WithdrawPages(MutableBytes pages) {
  Offers& offers = AllOffers();
  MutexLock lock(offers.mutex);
  const auto ended = offers.by_start.extract(pages.data());
  lock.Unlock();  // The driver may take a while to let go.
}

std::shared_ptr<void> TakeOfferAt(const uint8_t* address,
                                  const std::function<std::shared_ptr<void>(MutableBytes)>& take) {
  Offers& offers = AllOffers();
  const MutexLock lock(offers.mutex);
  const auto found = offers.by_start.lower_bound(address);
  if (found == offers.by_start.end()) return nullptr;
  Offer& offer = found->second;
  if (address >= offer.pages.data() + offer.pages.size()) return nullptr;
  if (!offer.taken) offer.taken = take(offer.pages);
  return offer.taken;
}

void DiscardPages(MutableBytes pages) {
  WithdrawPages(pages);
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
