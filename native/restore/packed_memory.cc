#include "restore/packed_memory.h"

#include <unordered_map>
#include <utility>

#include "base/mutex.h"
#include "codec/packing.h"

namespace tensorkeep {
namespace {

class PackedMemory : public Memory {
 public:
  PackedMemory(std::shared_ptr<Memory> packed, size_t bits)
      : Memory(packed->device(), packed->size() * 8 / bits),
        packed_(std::move(packed)),
        bits_(bits) {}

  uint8_t* address() const override { return nullptr; }

  void CopyToHost(const Region& /*region*/, uint8_t* /*host*/) const override {
    throw Error(Code::kInvalidArgument, "packed memory cannot be read");
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    region.ForEachRun([&](size_t from, size_t to) {
      for (size_t done = 0; done < region.run_bytes; done += kMiB)
        Write(host + from + done, to + done, std::min(kMiB, region.run_bytes - done));
    });
  }

 private:
  struct SharedByte {
    uint8_t value = 0;
    size_t bits_known = 0;
  };

  void Write(const uint8_t* elements, size_t first, size_t count) {
    const size_t start = first * bits_;
    const size_t end = start + count * bits_;
    std::vector<uint8_t> bytes(DivideRoundingUp(end, 8) - start / 8);
    PackBits(elements, count, bits_, start % 8, bytes.data());
    const Region region{.to_offset = start / 8, .run_bytes = bytes.size()};
    if (start % 8 == 0 && end % 8 == 0) return packed_->CopyFromHost(region, bytes.data());
    // Of two runs that share a byte, the one that writes last has the bits of both.
    const MutexLock lock(mutex_);
    const size_t head_bits = std::min(RoundUp(start, 8), end) - start;
    if (head_bits > 0) bytes.front() = Join(start / 8, bytes.front(), head_bits);
    if (end % 8 != 0 && end > start + head_bits)
      bytes.back() = Join(end / 8, bytes.back(), end % 8);
    packed_->CopyFromHost(region, bytes.data());
  }

  uint8_t Join(size_t place, uint8_t value, size_t bit_count) REQUIRES(mutex_) {
    SharedByte& shared = shared_bytes_[place];
    const uint8_t joined = shared.value |= value;
    shared.bits_known += bit_count;
    if (shared.bits_known == 8) shared_bytes_.erase(place);
    return joined;
  }

  const std::shared_ptr<Memory> packed_;
  const size_t bits_;
  Mutex mutex_;
  std::unordered_map<size_t, SharedByte> shared_bytes_ GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Memory> PackInto(std::shared_ptr<Memory> packed, size_t bits) {
  return std::make_shared<PackedMemory>(std::move(packed), bits);
}

}  // namespace tensorkeep
