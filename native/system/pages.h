#pragma once

#include <functional>
#include <memory>

#include "base/bytes.h"

// The seam for virtual memory.
namespace tensorkeep {

// 4 KiB on most systems, and 16 KiB on Apple's processors.
size_t PageSize();

// Owns page-aligned address space, which takes memory only as it is touched.
class Pages {
 public:
  Pages() = default;

  // Empty if the system refuses.
  explicit Pages(size_t size);

  // Takes over a mapping of a file.
  explicit Pages(MutableBytes mapping) : bytes_(mapping) {}

  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  MutableBytes bytes() const { return bytes_; }

 private:
  static MutableBytes Map(size_t size);
  static void Unmap(MutableBytes pages);

  MutableBytes bytes_;
};

// Keeps whole pages in physical memory. False if the system refuses.
bool PinPages(MutableBytes pages);
void UnpinPages(MutableBytes pages);

// Says that all of one Pages is worth the time that a GPU's driver takes to lock it, since it will
// be copied to or from again and again. The offer ends when the pages are discarded or unmapped.
void OfferPages(MutableBytes pages);
void WithdrawPages(MutableBytes pages);

// What a driver holds of the offered pages that `address` lies in, or null if it lies in none. The
// first call for an offer has `take` make that, and the offer drops it as it ends.
std::shared_ptr<void> TakeOfferAt(const uint8_t* address,
                                  const std::function<std::shared_ptr<void>(MutableBytes)>& take);

// Has the system provide whole pages now, which others may be using. Only Linux does, from 5.14 on.
void PopulatePages(MutableBytes pages);

// Gives whole pages back to the system. Their addresses stay valid.
void DiscardPages(MutableBytes pages);

// The whole pages within a range.
inline MutableBytes PagesIn(MutableBytes range, size_t page = PageSize()) {
  const size_t head = -reinterpret_cast<uintptr_t>(range.data()) % page;
  if (range.size() < head) return {};
  return range.subspan(head, RoundDown(range.size() - head, page));
}

// Puts pages of zeros in the place of whole pages, which then hold on to no file.
void ReplacePages(MutableBytes pages);

inline constexpr size_t kHugePage = 2 * kMiB;

// The whole huge pages within a range.
inline MutableBytes HugePagesIn(MutableBytes range) { return PagesIn(range, kHugePage); }

// Puts a huge page in the place of small ones, with their contents, if few have been touched yet.
// Does nothing before Linux 6.1, or where huge pages are turned off.
void MakeHugePage(uint8_t* start);

// Says that a range, which starts at a page, is about to be written, so that it may be faulted in
// by huge pages. A huge page may span neighbouring ranges that are all advised.
void AdviseHugePages(MutableBytes pages);

}  // namespace tensorkeep
