#include <doctest/doctest.h>

#include "codec/blosc.h"
#include "codec/chunk_codec.h"
#include "codec/zstd_frame.h"
#include "data.h"

namespace tensorkeep {
namespace {

// In buffers of the exact sizes, so that AddressSanitizer sees any overrun.
size_t RoundTrip(const Data& data, size_t width, int level = blosc::kAutoLevel) {
  Data encoded(blosc::EncodedBound(data.size()));
  encoded.resize(blosc::Encode(data, width, level, encoded));
  Data decoded(data.size());
  blosc::Decode(Data(encoded), decoded);
  REQUIRE(decoded == data);
  return encoded.size();
}

}  // namespace

TEST_CASE("blosc round-trips every kind of data around every block border") {
  const Data kinds[] = {Noise(1100 * kKiB), Weights(275 * kKiB), Data(1100 * kKiB),
                        Elements<uint32_t>(275 * kKiB, [](size_t i) { return i % 1000; })};
  for (const Data& kind : kinds) {
    for (const size_t width : {1, 2, 4, 8}) {
      for (const size_t count : {1, 2, 15, 16, 127, 128, 129, 1000, 65537, 131072, 131073}) {
        const Data data(kind.begin(), kind.begin() + static_cast<ptrdiff_t>(count * width));
        CHECK(RoundTrip(data, width) <= blosc::kHeaderSize + data.size());
        if (count <= 1000) RoundTrip(data, width, 7);
      }
    }
  }
}

TEST_CASE("blosc chooses anew for each block of a mixed chunk") {
  Data data = Noise(2 * kMiB);
  std::fill(data.begin() + 1536 * kKiB, data.end(), 0);
  CHECK(RoundTrip(data, 4) < 1540 * kKiB);
}

TEST_CASE("a zstd level is no larger than the automatic choice on weights") {
  const Data data = Weights(128 * kKiB);
  CHECK(RoundTrip(data, 4, 5) <= RoundTrip(data, 4));
}

TEST_CASE("a blosc chunk that is cut short or of another size is refused") {
  const Data data = Weights(1000);
  Data encoded(blosc::EncodedBound(data.size()));
  encoded.resize(blosc::Encode(data, 4, blosc::kAutoLevel, encoded));
  Data out(data.size());
  for (size_t size = 0; size < encoded.size(); size += 13) {
    Data cut(encoded.begin(), encoded.begin() + static_cast<ptrdiff_t>(size));
    if (size >= blosc::kHeaderSize) Store(&cut[12], static_cast<uint32_t>(size));
    REQUIRE(CodeOf([&] { blosc::Decode(cut, out); }) == Code::kCorrupt);
  }
  out.push_back(0);
  CHECK(CodeOf([&] { blosc::Decode(encoded, out); }) == Code::kCorrupt);
}

TEST_CASE("a chunk with any flipped bit, or in another's place, is refused untouched") {
  const Data data = Weights(200);
  for (const size_t width : {0, 4}) {
    const ChunkCodec codec = ChunkCodec::Own(width);
    Data encoded(codec.EncodedBound(data.size()));
    encoded.resize(codec.Encode(data, blosc::kAutoLevel, encoded).size());
    const uint32_t checksum = ChunkCodec::Checksum(encoded);
    Data out(data.size());
    for (size_t bit = 0; bit < encoded.size() * 8; ++bit) {
      Data flipped = encoded;
      flipped[bit / 8] ^= 1 << (bit % 8);
      REQUIRE(CodeOf([&] { codec.Decode(flipped, checksum, out); }) == Code::kCorrupt);
    }
    CHECK(CodeOf([&] { codec.Decode(encoded, checksum + 1, out); }) == Code::kCorrupt);
    CHECK(out == Data(data.size()));
    codec.Decode(encoded, checksum, out);
    CHECK(out == data);
  }
}

TEST_CASE("a zstd frame is not expanded past the limit") {
  const Data zeros(8 * kMiB);
  Data frame(4096);
  frame.resize(ZstdCompress(zeros, frame, 1).value());
  CHECK(ZstdDecompressUpTo(frame, zeros.size()).size() == zeros.size());
  CHECK(CodeOf([&] { ZstdDecompressUpTo(frame, zeros.size() - 1); }) == Code::kLimit);
  frame.pop_back();
  CHECK(CodeOf([&] { ZstdDecompressUpTo(frame, zeros.size()); }) == Code::kCorrupt);
}

}  // namespace tensorkeep
