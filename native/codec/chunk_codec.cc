#include "codec/chunk_codec.h"

#include <algorithm>

#include "base/error.h"
#include "codec/blosc.h"
#include "codec/crc32c.h"

namespace tensorkeep {
namespace {

constexpr size_t kChecksumSize = sizeof(uint32_t);

}  // namespace

ChunkCodec::ChunkCodec(size_t shuffle_width) : shuffle_width_(shuffle_width) {
  if (shuffle_width > 8 || (shuffle_width & (shuffle_width - 1)) != 0) {
    throw Error(Code::kInvalidArgument, Concat("cannot shuffle by ", shuffle_width, " bytes"));
  }
}

size_t ChunkCodec::EncodedBound(size_t size) const {
  return (shuffle_width_ == 0 ? size : blosc::EncodedBound(size)) + kChecksumSize;
}

Bytes ChunkCodec::Encode(Bytes chunk, int level, MutableBytes out) const {
  size_t size = chunk.size();
  if (shuffle_width_ == 0) {
    std::ranges::copy(chunk, out.data());
  } else {
    size = blosc::Encode(chunk, shuffle_width_, level, out);
  }
  Store(&out[size], Crc32c(out.first(size)));
  return out.first(size + kChecksumSize);
}

uint32_t ChunkCodec::Checksum(Bytes encoded) {
  return Load<uint32_t>(encoded.last(kChecksumSize).data());
}

bool ChunkCodec::IsWhole(Bytes encoded, uint32_t expected) {
  return encoded.size() >= kChecksumSize && Checksum(encoded) == expected &&
         Crc32c(encoded.first(encoded.size() - kChecksumSize)) == expected;
}

void ChunkCodec::Decode(Bytes encoded, uint32_t expected, MutableBytes chunk) const {
  // What was found is not quoted: the file could be a link to one that is none of our business.
  if (!IsWhole(encoded, expected)) throw Corrupt("it does not match its checksum, ", Hex(expected));
  const Bytes body = encoded.first(encoded.size() - kChecksumSize);
  if (shuffle_width_ != 0) {
    blosc::Decode(body, chunk);
  } else if (body.size() == chunk.size()) {
    std::ranges::copy(body, chunk.data());
  } else {
    throw Corrupt("the chunk holds ", body.size(), " bytes, not ", chunk.size());
  }
}

}  // namespace tensorkeep
