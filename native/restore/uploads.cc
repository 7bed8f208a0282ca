#include "restore/uploads.h"

#include <utility>

#include "slicing/chunk_grid.h"

namespace tensorkeep {

void Uploads::Add(const uint8_t* from, const Region& region, Memory& to) {
  if (to.copies_by_dma()) return copies_.FromHost(from, region, to);
  to.CopyFromHost(region, from);
}

const uint8_t* Uploads::Keep(std::vector<uint8_t> bytes) {
  if (kept_bytes_ >= 2 * kMaxChunkBytes) {
    if (const std::optional<Error> error = WaitForFence([&](const Fence& fence) { Start(fence); }))
      throw Error(*error);
  }
  kept_bytes_ += bytes.size();
  return kept_.emplace_back(std::move(bytes)).data();
}

void Uploads::Start(const Fence& fence) {
  kept_bytes_ = 0;
  const auto kept = std::make_shared<decltype(kept_)>(std::exchange(kept_, {}));
  EnqueueAll(copies_.TakeWork(), [kept, fence](std::optional<Error> error) {
    kept->clear();
    fence(std::move(error));
  });
}

}  // namespace tensorkeep
