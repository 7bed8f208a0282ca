#pragma once

#include "base/bytes.h"

// The seam for virtual memory.
namespace tensorkeep {

// Owns page-aligned address space, which takes memory only as it is touched.
class Pages {
 public:
  Pages() = default;

  // Empty if the system refuses.
  explicit Pages(size_t size);

  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  MutableBytes bytes() const { return bytes_; }

 private:
  MutableBytes bytes_;
};

// Keeps whole pages in physical memory. False if the system refuses.
bool PinPages(MutableBytes pages);
void UnpinPages(MutableBytes pages);

// Gives whole pages back to the system. Their addresses stay valid.
void DiscardPages(MutableBytes pages);

// Says that all of a range is about to be written, so that it may be faulted in by huge pages.
void AdviseHugePages(MutableBytes range);

}  // namespace tensorkeep
