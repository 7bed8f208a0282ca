#include "slicing/chunk_grid.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "slicing/stream_copy.h"

namespace tensorkeep {
namespace {

constexpr size_t kMaxArrayBytes = size_t{1} << 53;

size_t ByteSize(const std::vector<size_t>& shape, size_t item_size, size_t limit,
                const char* what) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  size_t size = item_size;
  for (const size_t length : shape) {
    if (__builtin_mul_overflow(size, length, &size) || size > limit) {
      throw Error(Code::kLimit, Concat(what, " is larger than the limit of ", limit, " bytes"));
    }
  }
  return size;
}

}  // namespace

// The part of a chunk that lies in the array.
struct ChunkGrid::Box {
  std::array<size_t, kMaxRank> extent;
  size_t offset = 0;  // Of its first byte in the array.
  size_t bytes = 0;
  // The axes from `outer_rank` on form pieces that are contiguous in both the array and the chunk.
  size_t outer_rank = 0;
  size_t piece_bytes = 0;
};

ChunkGrid::ChunkGrid(std::vector<size_t> shape, std::vector<size_t> chunk_shape, size_t item_size)
    : shape_(std::move(shape)),
      chunk_shape_(std::move(chunk_shape)),
      item_size_(item_size),
      array_bytes_(ByteSize(shape_, item_size, kMaxArrayBytes, "an array")),
      chunk_bytes_(ByteSize(chunk_shape_, item_size, kMaxChunkBytes, "a chunk")) {
  if (shape_.size() > kMaxRank) {
    throw Error(Code::kLimit, Concat("rank ", shape_.size(), " is past the limit of ", kMaxRank));
  }
  if (chunk_shape_.size() != shape_.size() || chunk_bytes_ == 0) {
    throw Error(Code::kInvalidArgument, "the chunk shape does not fit the array");
  }
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    chunks_along_.push_back(DivideRoundingUp(shape_[axis], chunk_shape_[axis]));
    chunk_count_ *= chunks_along_.back();
  }
}

ChunkGrid::Box ChunkGrid::BoxOf(size_t chunk) const {
  Box box;
  box.bytes = box.piece_bytes = item_size_;
  box.outer_rank = shape_.size();
  size_t stride = item_size_;
  bool contiguous = true;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    const size_t start = chunk % chunks_along_[axis] * chunk_shape_[axis];
    chunk /= chunks_along_[axis];
    box.extent[axis] = std::min(chunk_shape_[axis], shape_[axis] - start);
    box.offset += start * stride;
    box.bytes *= box.extent[axis];
    stride *= shape_[axis];
    if (contiguous) {
      box.outer_rank = axis;
      box.piece_bytes = box.bytes;
      contiguous = chunk_shape_[axis] == shape_[axis];
    }
  }
  return box;
}

template <typename Copy>
void ChunkGrid::ForEachPiece(const Box& box, Copy copy) const {
  size_t array_stride = item_size_;
  size_t chunk_stride = item_size_;
  for (size_t axis = box.outer_rank; axis < shape_.size(); ++axis) {
    array_stride *= shape_[axis];
    chunk_stride *= chunk_shape_[axis];
  }
  for (size_t piece = 0; piece < box.bytes / box.piece_bytes; ++piece) {
    size_t in_array = 0;
    size_t in_chunk = 0;
    size_t array_step = array_stride;
    size_t chunk_step = chunk_stride;
    for (size_t axis = box.outer_rank, rest = piece; axis-- > 0; rest /= box.extent[axis]) {
      in_array += rest % box.extent[axis] * array_step;
      in_chunk += rest % box.extent[axis] * chunk_step;
      array_step *= shape_[axis];
      chunk_step *= chunk_shape_[axis];
    }
    copy(box.offset + in_array, in_chunk, box.piece_bytes);
  }
}

size_t ChunkGrid::BytesInside(size_t chunk) const {
  return chunk_count_ == 1 ? array_bytes_ : BoxOf(chunk).bytes;
}

std::optional<size_t> ChunkGrid::OffsetIfContiguous(size_t chunk) const {
  if (chunk_count_ == 1 && array_bytes_ == chunk_bytes_) return 0;
  const Box box = BoxOf(chunk);
  if (box.piece_bytes != chunk_bytes_) return std::nullopt;
  return box.offset;
}

void ChunkGrid::Gather(const uint8_t* array, size_t chunk, uint8_t* out) const {
  size_t filled = 0;
  ForEachPiece(BoxOf(chunk), [&](size_t in_array, size_t in_chunk, size_t size) {
    std::fill(out + filled, out + in_chunk, 0);
    StreamCopy(out + in_chunk, array + in_array, size);
    filled = in_chunk + size;
  });
  std::fill(out + filled, out + chunk_bytes_, 0);
}

void ChunkGrid::Scatter(const uint8_t* in, size_t chunk, uint8_t* array) const {
  ForEachPiece(BoxOf(chunk), [&](size_t in_array, size_t in_chunk, size_t size) {
    std::memcpy(array + in_array, in + in_chunk, size);
  });
}

std::string ChunkGrid::Coordinates(size_t chunk) const {
  std::string text;
  size_t stride = chunk_count_;
  for (const size_t along : chunks_along_) {
    stride /= along;
    text += Concat("/", chunk / stride % along);
  }
  return text;
}

std::optional<size_t> ChunkGrid::ChunkAt(std::string_view coordinates) const {
  std::string_view rest = coordinates;
  TakeUntil(rest, '/');
  size_t chunk = 0;
  for (const size_t along : chunks_along_) {
    const std::optional<uint64_t> at = ParseNumber(TakeUntil(rest, '/'));
    if (!at || *at >= along) return std::nullopt;
    chunk = chunk * along + *at;
  }
  // Only one spelling counts, so that distinct keys are distinct chunks.
  if (Coordinates(chunk) != coordinates) return std::nullopt;
  return chunk;
}

}  // namespace tensorkeep
