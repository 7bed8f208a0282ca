#include "save/late_memory.h"

#include <algorithm>
#include <utility>

namespace tensorkeep {

class LateMemory::Piece : public Memory {
 public:
  explicit Piece(size_t size) : Memory(nullptr, size) {}

  void Set(const uint8_t* data) { data_ = data; }
  uint8_t* address() const override { return const_cast<uint8_t*>(data_); }
  void CopyToHost(const Region& region, uint8_t* host) const override {
    CopyRegion(region, data_, host);
  }
  void CopyFromHost(const Region& /*region*/, const uint8_t* /*host*/) override {
    throw Error(Code::kInvalidArgument, "late memory is only read");
  }

 private:
  const uint8_t* data_ = nullptr;
};

std::shared_ptr<Memory> LateMemory::Expect(size_t size) {
  const std::lock_guard lock(mutex_);
  return pieces_.emplace_back(std::make_shared<Piece>(size));
}

void LateMemory::Supply(std::span<const Bytes> pieces) {
  std::unique_lock lock(mutex_);
  if (decided_) return;
  if (!std::ranges::equal(pieces, pieces_, {}, &Bytes::size, &Memory::size)) {
    return Decide(Error(Code::kIo, "a GPU buffer was unmapped before it was read"),
                  std::move(lock));
  }
  for (size_t i = 0; i < pieces.size(); ++i) pieces_[i]->Set(pieces[i].data());
  Decide(std::nullopt, std::move(lock));
}

void LateMemory::Fail(const Error& error) {
  std::unique_lock lock(mutex_);
  if (!decided_) Decide(error, std::move(lock));
}

void LateMemory::Await(const Fence& fence) {
  std::unique_lock lock(mutex_);
  fence_ = fence;
  if (decided_) Decide(error_, std::move(lock));
}

void LateMemory::Decide(std::optional<Error> error, std::unique_lock<std::mutex> lock) {
  decided_ = true;
  error_ = error;
  const Fence fence = std::exchange(fence_, nullptr);
  lock.unlock();
  if (fence) fence(std::move(error));
}

}  // namespace tensorkeep
