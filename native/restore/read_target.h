#pragma once

#include "codec/cast.h"
#include "device/device.h"
#include "device/device_copies.h"
#include "format/array_index.h"
#include "restore/rows.h"

namespace tensorkeep {

// Strided copies that cast on the way. Their regions count elements, not bytes.

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, uint8_t* to);

// Memory that the host cannot address is filled through a small buffer.
void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, Memory& to);

// The copies that take one extent's chunks into the targets' shards. Those by DMA are only
// collected, so that no compute thread waits for a GPU, and all replicas get a chunk at once.
class Uploads {
 public:
  // If `to` copies by DMA, `from` must stay as it is until the fence. Otherwise this copies at
  // once.
  void Add(const uint8_t* from, const Region& region, Memory& to);

  // Keeps bytes that had to be converted, and so are not in the extent's memory, until the fence.
  // Call it before the Add that uses them. It waits for the earlier copies if it holds too much.
  const uint8_t* Keep(std::vector<uint8_t> bytes);

  // Leaves it empty. If it throws, it has started nothing.
  void Start(const Fence& fence);

 private:
  DeviceCopies copies_;
  std::vector<std::vector<uint8_t>> kept_;
  size_t kept_bytes_ = 0;
};

// Where a stored array goes: all of it to `data`, or parts of it to `shards`, for which only the
// chunks that they touch are read. With neither, it is only checked. A shard may reach past the end
// of the array, and keeps its bytes there.
struct ReadTarget {
  uint32_t array = 0;  // The number in the checkpoint's index.
  uint8_t* data = nullptr;
  std::vector<Shard> shards;
  std::optional<Cast> cast;  // The cast from the stored dtype to the target's.
  // The rows to gather, if any. The only shard is then their result, in the host's memory.
  std::shared_ptr<const Rows> rows;

  // Whether some shard gets its bytes by DMA, and so after Deliver has returned.
  bool IsUploaded() const;

  // The size of one of the grid's items in this target, after any cast.
  size_t ItemSizeOf(const ChunkGrid& grid) const {
    return cast ? cast->to_size() : grid.item_size();
  }
};

// Some of the bytes of one decoded chunk, in the order in which it is stored: whole elements.
struct ChunkPart {
  const ArrayType* type = nullptr;
  uint64_t chunk = 0;  // The number in the array's grid.
  size_t first = 0;
  size_t size = 0;

  bool IsWhole() const { return size == type->grid.chunk_bytes(); }
};

// The coordinates in the array of the part's first element.
std::vector<size_t> StartOf(const ChunkPart& part);

// The range from the first to the last byte of `part` that the target wants. Its size is 0 if there
// is none. A target with rows wants all of a part whose chunk has any.
ChunkPart WantedOf(const ChunkPart& part, const ReadTarget& target);

// The numbers of an untiled array's chunks outside which the target wants none: first and end.
std::pair<uint64_t, uint64_t> ChunksWanted(const ChunkGrid& grid, const ReadTarget& target);

// Whether the target takes only some of the elements of the part's chunk.
bool LeavesSomeOf(const ChunkPart& part, const ReadTarget& target);

// Where the part's whole chunk lies in the target just as it is decoded, or null.
uint8_t* DestinationOf(const ChunkPart& part, const ReadTarget& target);

// The range from the first to the last byte that the part's chunk has in `target.data`. Empty
// without that.
Bytes RangeOf(const ChunkPart& part, const ReadTarget& target);

// However many shards and replicas want a part, it is read and decoded once, and then given to
// this.
void Deliver(const ChunkPart& part, const uint8_t* bytes, const ReadTarget& target,
             Uploads& uploads);

}  // namespace tensorkeep
