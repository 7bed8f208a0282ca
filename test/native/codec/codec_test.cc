#include <doctest/doctest.h>

#include <cmath>

#include "codec/blosc.h"
#include "codec/chunk_codec.h"
#include "codec/crc32c.h"
#include "codec/zstd_frame.h"
#include "data.h"

namespace tensorkeep {
namespace {

// In buffers of the exact sizes, so that AddressSanitizer sees any overrun.
Data BloscOf(const Data& data, size_t width, int level = blosc::kAutoLevel) {
  Data encoded(blosc::EncodedBound(data.size()));
  ChunkScan scan(data);
  const auto [size, checksum] = blosc::Encode(scan, width, level, encoded);
  encoded.resize(size);
  REQUIRE(checksum == Crc32cPortable(encoded));
  return {encoded.begin(), encoded.end()};
}

size_t RoundTrip(const Data& data, size_t width, int level = blosc::kAutoLevel) {
  const Data encoded = BloscOf(data, width, level);
  Data decoded(data.size());
  blosc::Decode(encoded, decoded, /*streams=*/data.size() % 3 == 0);
  REQUIRE(decoded == data);
  return encoded.size();
}

}  // namespace

TEST_CASE("blosc round-trips every kind of data around every block border") {
  const Data kinds[] = {Noise(1100 * kKiB), Weights(275 * kKiB), Data(1100 * kKiB),
                        Elements<uint32_t>(275 * kKiB, [](size_t i) { return i % 1000; })};
  for (const Data& kind : kinds) {
    for (const size_t width : {1, 2, 4, 8}) {
      for (const size_t count :
           {1, 2, 15, 16, 127, 128, 129, 1000, 28672, 28673, 61440, 61441, 126976, 126977}) {
        const Data data(kind.begin(), kind.begin() + static_cast<ptrdiff_t>(count * width));
        CHECK(RoundTrip(data, width) <= blosc::kHeaderSize + data.size() + data.size() / 1000);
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

TEST_CASE("a thread's choice for one chunk never spoils the next, whatever follows what") {
  std::mt19937_64 random(5);
  const auto piece = [&](size_t size) {
    const uint64_t values = uint64_t{1} << (random() % 9);
    const uint64_t first = random();
    const uint64_t run = random() % 3 == 0 ? 1 + random() % 900 : 1;
    const uint64_t period = random() % 4 == 0 ? 1 + random() % 5000 : size + 1;
    Data bytes(size);
    for (size_t i = 0; i < size; ++i) {
      const bool is_outlier = random() % 20'000 == 0;
      bytes[i] = is_outlier    ? random()
                 : i >= period ? bytes[i - period]
                 : i % run > 0 ? bytes[i - 1]
                               : first + random() % values;
    }
    return bytes;
  };
  for (int round = 0; round < 150; ++round) {
    Data data;
    while (data.size() < 8 || random() % 3 > 0) {
      const Data more = piece(random() % (size_t{16} << (random() % 15)));
      data.insert(data.end(), more.begin(), more.end());
    }
    data.resize(RoundDown(data.size(), 8));
    RoundTrip(data, size_t{1} << (random() % 4), round % 10 == 0 ? 1 : blosc::kAutoLevel);
  }
}

TEST_CASE("a scan casts, fingerprints and finds NaN as separate passes would") {
  Data floats = Weights(200'003);
  const Cast cast("float32", "bfloat16");
  const FiniteCheck finite("bfloat16");
  for (const int expected : {int{kFiniteNumbers}, kFiniteNumbers | kNans}) {
    if (expected != kFiniteNumbers) Store(&floats[floats.size() - 4], NAN);
    Data halves(floats.size() / 2);
    cast.Run(floats.data(), halves.data(), halves.size() / 2);
    ChunkScan apart(halves, {.key = &FingerprintKey::OfProcess()});
    apart.Skim();
    for (const size_t width : {0, 2}) {
      const ChunkCodec codec = ChunkCodec::Own(width);
      ChunkScan fused(floats, {&cast, &finite, &FingerprintKey::OfProcess()});
      Data encoded(codec.EncodedBound(halves.size()));
      Data decoded(halves.size());
      codec.Decode(codec.Encode(fused, blosc::kAutoLevel, encoded), std::nullopt, decoded);
      CHECK(decoded == halves);
      CHECK(fused.fingerprint() == apart.fingerprint());
      CHECK(fused.Prefix() == apart.Prefix());
      CHECK(fused.kinds() == expected);
    }
  }
}

TEST_CASE("a seed gives the key that stored fingerprints were made with") {
  const FingerprintKey key = FingerprintKey::FromSeed("a run");
  const Data data(600'001, 7);
  ChunkScan scan(data, {.key = &key});
  scan.Skim();
  CHECK(key.id == 17600440708793197531U);
  CHECK(scan.fingerprint()[0] == 12435198389626309638U);
  CHECK(FingerprintKey::FromSeed("b run").id != key.id);
}

TEST_CASE("a fingerprint changes with any byte or its place") {
  for (const size_t size : {1, 31, 512, 4095, 4096, 4097, 600'001, 4 << 20}) {
    Data data = Noise(size);
    const auto fingerprint = [&] {
      ChunkScan scan(data, {.key = &FingerprintKey::OfProcess()});
      scan.Skim();
      return scan.fingerprint();
    };
    const Fingerprint original = fingerprint();
    for (size_t at = size; at-- > 0; at -= at / 3) {
      data[at] ^= 1 << (at % 8);
      REQUIRE(fingerprint() != original);
      data[at] ^= 1 << (at % 8);
    }
    if (size < 8192) continue;
    std::swap_ranges(&data[0], &data[4096], &data[4096]);
    CHECK(fingerprint() != original);
  }
}

TEST_CASE("a zstd level is no larger than the automatic choice on weights") {
  const Data data = Weights(128 * kKiB);
  CHECK(RoundTrip(data, 4, 5) <= RoundTrip(data, 4));
}

TEST_CASE("a blosc chunk that is cut short or of another size is refused") {
  const Data data = Weights(1000);
  const Data encoded = BloscOf(data, 4);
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
