#include "save/device_snapshot.h"

#include <algorithm>

namespace tensorkeep {
namespace {

// The bytes of a shard from a slice's first to its last.
struct SliceSpan {
  size_t slice;
  const Memory* memory;
  size_t offset;
  size_t size;

  size_t room() const { return RoundUp(size, 64); }  // Aligned copies are faster.
};

// None unless every slice of the batch can be copied on its device now.
std::vector<SliceSpan> SpansOf(const Batch& batch, const SavePlan& plan,
                               const ShardMemories& shards,
                               const std::set<const Memory*>& being_written) {
  std::vector<SliceSpan> spans;
  if (!batch.on_devices) return spans;
  for (const SavePlan::Chunk& chunk : plan.ChunksOf(batch)) {
    for (size_t number = chunk.first_slice; const Slice& slice : plan.SlicesOf(chunk)) {
      const Memory* const memory = shards.at(chunk.array)[slice.slot].get();
      if (!memory->copies_by_dma() || being_written.contains(memory)) return {};
      spans.push_back({number++, memory, slice.region.from_offset, slice.region.from_span()});
    }
  }
  return spans;
}

// Fills one device's blocks, one after the other.
class SpareFiller {
 public:
  void Expect(const SliceSpan& span) { to_come_ += span.room(); }

  // Whether the present block, or a new one, has that much room.
  bool MakeRoom(size_t size, Device& device, SparePool& pool) {
    if (!blocks.empty() && blocks.back()->size() - filled_ >= size) return true;
    std::shared_ptr<Memory> block = is_full_ ? nullptr : pool.Take(device, size, to_come_);
    is_full_ = !block;
    if (is_full_) return false;
    blocks.push_back(std::move(block));
    filled_ = 0;
    return true;
  }

  DeviceSnapshot::Place Add(const SliceSpan& span) {
    const DeviceSnapshot::Place place{blocks.back().get(), filled_};
    filled_ += span.room();
    to_come_ -= span.room();
    // The chunks of a shard mostly follow one another, and then are one copy.
    SpareCopy* const last = copies.empty() ? nullptr : &copies.back();
    if (last != nullptr && last->from == span.memory && last->to == place.block &&
        last->from_offset + last->size == span.offset &&
        last->to_offset + last->size == place.offset) {
      last->size += span.size;
    } else {
      copies.push_back({span.memory, span.offset, place.block, place.offset, span.size});
    }
    return place;
  }

  std::vector<std::shared_ptr<Memory>> blocks;
  std::vector<SpareCopy> copies;

 private:
  size_t to_come_ = 0;
  size_t filled_ = 0;  // Of the last block.
  bool is_full_ = false;
};

}  // namespace

DeviceSnapshot::DeviceSnapshot(const SavePlan& plan, const ShardMemories& shards,
                               const Request& request) {
  std::map<Device*, SpareFiller> fillers;
  std::vector<std::vector<SliceSpan>> batches;
  for (const Batch& batch : plan.batches()) {
    batches.push_back(SpansOf(batch, plan, shards, request.being_written));
    for (const SliceSpan& span : batches.back()) fillers[span.memory->device()].Expect(span);
  }
  for (const std::vector<SliceSpan>& spans : batches) {
    std::map<Device*, size_t> needs;
    for (const SliceSpan& span : spans) needs[span.memory->device()] += span.room();
    const bool fits = std::ranges::all_of(needs, [&](const auto& need) {
      return fillers[need.first].MakeRoom(need.second, *need.first, *request.pool);
    });
    if (!fits) continue;
    for (const SliceSpan& span : spans) {
      places_.resize(std::max(places_.size(), span.slice + 1));
      places_[span.slice] = fillers[span.memory->device()].Add(span);
    }
  }
  for (const auto& [device, filler] : fillers) {
    if (filler.copies.empty()) continue;
    blocks_.insert(blocks_.end(), filler.blocks.begin(), filler.blocks.end());
    device->StartSpareCopies(filler.copies);
  }
}

}  // namespace tensorkeep
