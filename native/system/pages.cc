#include "system/pages.h"

#include <map>
#include <utility>

#include "base/mutex.h"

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

Pages::Pages(size_t size) : bytes_(Map(size)) { AdviseHugePages(HugePagesIn(bytes_)); }

Pages::Pages(Pages&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() {
  if (bytes_.empty()) return;
  WithdrawPages(bytes_);
  Unmap(bytes_);
}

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

}  // namespace tensorkeep
