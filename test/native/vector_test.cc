#include <doctest/doctest.h>

#include "codec/crc32c.h"
#include "codec/fingerprint.h"
#include "codec/shuffle.h"
#include "data.h"

namespace tensorkeep {

TEST_CASE("the vector and hardware paths are the ones under test") {
  CHECK(HasHardwareCrc32c());
  CHECK(HasVectorShuffle());
}

TEST_CASE("CRC-32C gives the values of RFC 3720") {
  for (const auto crc : {Crc32c, Crc32cPortable}) {
    CHECK(crc(AsBytes("123456789"), 0) == 0xe3069283);
    CHECK(crc(Data(32, 0), 0) == 0x8a9136aa);
    CHECK(crc(Data(32, 0xff), 0) == 0x62a8ab43);
    CHECK(crc({}, 0) == 0);
  }
}

TEST_CASE("hardware CRC-32C agrees with the portable one at any length, alignment and split") {
  const Data data = Noise(40'000);
  for (size_t size = 0; size < 39'000; size += size < 100 ? 1 : 307) {
    const Bytes bytes = Bytes(data).subspan(size % 17, size);
    const uint32_t expected = Crc32cPortable(bytes);
    REQUIRE(Crc32c(bytes) == expected);
    REQUIRE(Crc32c(bytes.subspan(size / 3), Crc32c(bytes.first(size / 3))) == expected);
  }
}

TEST_CASE("fingerprints agree with the portable ones, and change with any byte or its place") {
  for (const size_t size : {1, 31, 32, 4095, 4096, 4097, 600'001, 4 << 20}) {
    Data data = Noise(size);
    const Fingerprint original = FingerprintOf(data);
    REQUIRE(original == FingerprintPortable(data));
    for (size_t at = size; at-- > 0; at -= at / 3) {
      data[at] ^= 1 << (at % 8);
      REQUIRE(FingerprintOf(data) != original);
      data[at] ^= 1 << (at % 8);
    }
    if (size < 8192) continue;
    std::swap_ranges(&data[0], &data[4096], &data[4096]);
    CHECK(FingerprintOf(data) != original);
  }
}

TEST_CASE("vector shuffles agree with the portable ones and with the definition") {
  for (const size_t width : {1, 2, 3, 4, 8, 16}) {
    for (size_t count = 1; count < 300; count += count < 70 ? 1 : 37) {
      const Data elements = Noise(count * width, count);
      std::vector<Data> fast(width, Data(count));
      std::vector<Data> portable = fast;
      std::vector<uint8_t*> fast_planes;
      std::vector<uint8_t*> portable_planes;
      for (size_t p = 0; p < width; ++p) {
        fast_planes.push_back(fast[p].data());
        portable_planes.push_back(portable[p].data());
      }
      SplitPlanes(elements.data(), count, fast_planes);
      SplitPlanesPortable(elements.data(), 0, count, portable_planes);
      REQUIRE(fast == portable);
      REQUIRE(fast[width - 1][count / 2] == elements[count / 2 * width + width - 1]);

      const std::vector<const uint8_t*> planes(fast_planes.begin(), fast_planes.end());
      Data joined(elements.size());
      JoinPlanes(planes, count, joined.data());
      REQUIRE(joined == elements);
      joined.assign(joined.size(), 0);
      JoinPlanesPortable(planes, 0, count, joined.data());
      REQUIRE(joined == elements);
    }
  }
}

}  // namespace tensorkeep
