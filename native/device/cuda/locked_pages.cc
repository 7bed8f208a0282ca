#include "device/cuda/locked_pages.h"

#include <algorithm>

#include "system/pages.h"

namespace tensorkeep::cuda {

std::shared_ptr<LockedPages> LockedPages::At(const std::shared_ptr<const Context>& context,
                                             const uint8_t* address) {
  return std::static_pointer_cast<LockedPages>(TakeOfferAt(
      address, [&](MutableBytes pages) { return std::make_shared<LockedPages>(context, pages); }));
}

LockedPages::LockedPages(std::shared_ptr<const Context> context, MutableBytes pages)
    : context_(std::move(context)),
      pages_(pages),
      blocks_(DivideRoundingUp(pages.size(), kBlock), Block::kUntried) {}

LockedPages::~LockedPages() {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    if (blocks_[i] == Block::kLocked) context_->Try(&Api::MemHostUnregister, &pages_[i * kBlock]);
  }
}

size_t LockedPages::LockFrom(const uint8_t* address) {
  const auto offset = static_cast<size_t>(address - pages_.data());
  const size_t start = RoundDown(offset, kBlock);
  const size_t size = std::min(kBlock, pages_.size() - start);
  const MutexLock lock(mutex_);
  Block& block = blocks_[offset / kBlock];
  if (block == Block::kUntried) {
    const Result result =
        context_->Try(&Api::MemHostRegister, &pages_[start], size, kRegisterPortable);
    block = result == Result::kSuccess ? Block::kLocked : Block::kRefused;
  }
  return block == Block::kLocked ? start + size - offset : 0;
}

bool LockedPages::Lock(MutableBytes range) {
  for (size_t offset = 0; offset < range.size(); offset += kBlock) {
    if (LockFrom(&range[offset]) == 0) return false;
  }
  return true;
}

}  // namespace tensorkeep::cuda
