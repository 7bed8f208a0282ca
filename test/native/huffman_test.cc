#include "codec/huffman.h"

#include <doctest/doctest.h>
#include <zstd.h>

#include "data.h"

namespace tensorkeep {
namespace {

// Bytes on both sides of a sign bit, each `odds` times as likely as the one above it.
Data Skewed(size_t size, double odds) {
  std::mt19937_64 random(size);
  std::geometric_distribution<unsigned> depth(1 - odds);
  return Elements<uint8_t>(
      size, [&](size_t) { return (60 - std::min(depth(random), 12U)) | ((random() % 2) << 7); });
}

// In a buffer of the exact size, so that AddressSanitizer sees any overrun.
std::optional<Data> FrameOf(const Data& data) {
  Data frame(data.size());
  const std::optional<size_t> size = huffman::Encode(data, frame);
  return size ? std::optional(Data(frame.begin(), frame.begin() + static_cast<ptrdiff_t>(*size)))
              : std::nullopt;
}

std::optional<Data> DecodedByLibzstd(const Data& frame, size_t size) {
  Data out(size);
  return ZSTD_decompress(out.data(), size, frame.data(), frame.size()) == size ? std::optional(out)
                                                                               : std::nullopt;
}

}  // namespace

TEST_CASE("our Huffman frames are what libzstd reads, at every length of the last word") {
  for (const double odds : {0.45, 0.6, 0.7}) {
    for (size_t step = 0; step < 40; ++step) {
      const Data data = Skewed(
          step % 2 == 0 ? huffman::kMinBytes + step / 2 : huffman::kMaxBytes - step / 2, odds);
      const Data frame = FrameOf(data).value();
      REQUIRE(DecodedByLibzstd(frame, data.size()) == data);
      Data out(data.size());
      REQUIRE(huffman::Decode(frame, out));
      REQUIRE(out == data);
    }
  }
}

TEST_CASE("bytes that the sample has missed are coded right, or left to libzstd") {
  Data data = Skewed(huffman::kMaxBytes, 0.25);
  std::fill_n(&data[100], 500, 50);  // Eight of these do not fit in a word.
  CHECK(DecodedByLibzstd(FrameOf(data).value(), data.size()) == data);
  for (size_t at = 700; at < 708; ++at) {
    Data odd = data;
    odd[at] = 100;
    CHECK(!FrameOf(odd));
  }
  CHECK(!FrameOf(Noise(huffman::kMaxBytes)));
}

TEST_CASE("of a damaged Huffman frame, we accept nothing but what libzstd gives") {
  const Data frame = FrameOf(Skewed(5000, 0.5)).value();
  Data out(5000);
  for (size_t bit = 0; bit < frame.size() * 8; bit += bit < 800 ? 1 : 97) {
    Data flipped = frame;
    flipped[bit / 8] ^= 1 << (bit % 8);
    if (huffman::Decode(flipped, out)) REQUIRE(DecodedByLibzstd(flipped, out.size()) == out);
  }
}

}  // namespace tensorkeep
