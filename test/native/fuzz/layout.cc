// The input chooses how another program laid an array out, where its chunk is split, and which box
// of it is wanted. What the read pipeline delivers is compared with an element-wise copy.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <numeric>

#include "device/host_memory.h"
#include "restore/read_job.h"
#include "storage/file_system.h"

namespace tensorkeep {
namespace {

using Shape = std::vector<size_t>;

// Each byte of the array stands for its place.
uint8_t ByteAt(const Shape& at, size_t byte) {
  size_t mixed = byte;
  for (const size_t step : at) mixed = mixed * 37 + step + 1;
  return static_cast<uint8_t>(mixed);
}

std::string BytesOf(const Box& box, size_t item_size, const Shape& order, bool is_swapped) {
  std::string bytes;
  Shape at = box.start;
  for (size_t element = 0; element < box.Elements(); ++element) {
    for (size_t place = order.size(), rest = element; place-- > 0; rest /= box.shape[order[place]])
      at[order[place]] = box.start[order[place]] + rest % box.shape[order[place]];
    for (size_t byte = 0; byte < item_size; ++byte)
      bytes += static_cast<char>(ByteAt(at, is_swapped ? item_size - 1 - byte : byte));
  }
  return bytes;
}

void Read(const OpenCheckpoint& checkpoint, const ReadTarget& target) {
  Uploads uploads;  // None, since the target is on the host.
  FreshPages pages;
  ReadPlan plan(checkpoint);
  plan.AddArray(target);
  for (Extent& extent : plan.GroupIntoExtents()) {
    std::vector<uint8_t> memory(extent.memory_needed());
    extent.memory = memory;
    while (extent.next() != Extent::Step::kDone)
      extent.next() == Extent::Step::kRead ? extent.Read() : extent.Decode(uploads, pages);
    if (!extent.damage.empty()) std::abort();
  }
}

void Test(FuzzedDataProvider& input) {
  const auto pick = [&](size_t least, size_t most) {
    return input.ConsumeIntegralInRange(least, most);
  };
  const size_t rank = pick(0, 3);
  const size_t item_size = size_t{1} << pick(0, 3);
  Shape shape, chunk_shape, in_rows(rank);
  std::iota(in_rows.begin(), in_rows.end(), 0);
  Shape order = in_rows;
  Box wanted;
  for (size_t axis = 0; axis < rank; ++axis) {
    shape.push_back(pick(1, 5));
    chunk_shape.push_back(pick(1, 6));
    wanted.start.push_back(pick(0, shape[axis] - 1));
    wanted.shape.push_back(pick(1, shape[axis] - wanted.start[axis]));
    std::swap(order[axis], order[pick(0, axis)]);
  }
  const bool is_swapped = item_size > 1 && input.ConsumeBool();
  const ChunkCodec codec{.width = item_size,
                         .is_big_endian = is_swapped,
                         .header_bytes = pick(0, 1),
                         .order = order == in_rows ? Shape() : order};
  const ArrayType type{.grid = {shape, chunk_shape, item_size}, .codec = codec};

  OpenCheckpoint checkpoint;
  checkpoint.files = std::make_shared<FileSet>(LocalFileSystem(), "");
  checkpoint.index.arrays.emplace_back();
  std::vector<StoredChunk>& chunks = checkpoint.index.chunks;
  std::string file;
  for (size_t number = 0; number < type.grid.chunk_count(); ++number) {
    const std::string bytes = std::string(codec.header_bytes, ' ') +
                              BytesOf(type.grid.BoxOf(number), item_size, order, is_swapped);
    const size_t split = codec.IsSeekable() ? pick(0, bytes.size() / item_size - 1) * item_size : 0;
    if (split > 0) chunks.push_back({.number = number, .offset = file.size(), .length = split});
    chunks.push_back({.number = number,
                      .first = split,
                      .offset = file.size() + split,
                      .length = bytes.size() - split});
    file += bytes;
  }
  checkpoint.files->AddContents("data", file);
  checkpoint.index.GroupChunks();
  checkpoint.index.SetTypes({type});

  std::string all(type.grid.array_bytes(), '\0');
  Read(checkpoint, {.data = AsMutableBytes(all).data()});
  if (all != BytesOf(type.grid.whole(), item_size, in_rows, false)) std::abort();
  std::string part(wanted.Elements() * item_size, '\0');
  Read(checkpoint, {.shards = {{wanted, WrapHostMemory(nullptr, AsMutableBytes(part), nullptr)}}});
  if (part != BytesOf(wanted, item_size, in_rows, false)) std::abort();
}

}  // namespace
}  // namespace tensorkeep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  tensorkeep::Test(input);
  return 0;
}
