// Another program's chunk: a byte of flags, a window size, a header size, 16 bits of expanded size,
// and the stored bytes. Expanding it in one go and in small windows must agree.
#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/error.h"
#include "codec/chunk_codec.h"

namespace tensorkeep {
namespace {

std::optional<std::vector<uint8_t>> Expand(const ChunkCodec& codec, size_t size, Bytes stored,
                                           size_t window) {
  try {
    ChunkStream stream(codec, size, 0);
    std::vector<uint8_t> out(size);
    size_t filled = 0;
    do {
      Bytes in = stored.first(std::min(window, stored.size()));
      stored = stored.subspan(in.size());
      for (bool has_more = true; has_more;) {
        const MutableBytes room =
            MutableBytes(out).subspan(filled, std::min(window, size - filled));
        const size_t got = stream.Expand(in, room);
        filled += got;
        has_more = got > 0 && got == room.size();
      }
      if (!in.empty()) std::abort();
    } while (!stored.empty());
    stream.Finish();
    if (filled != size) std::abort();
    return out;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace
}  // namespace tensorkeep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorkeep;
  if (size < 5) return 0;
  const ChunkCodec codec{
      .compression = ChunkCodec::CompressionNamed(
          std::array{"none", "zstd", "deflate", "varint"}[data[0] % 4]),
      .check = data[0] >= 128 ? ChunkCodec::Check::kCrc32 : ChunkCodec::Check::kNone,
      .width = size_t{1} << (data[0] >> 2 & 3),
      .header_bytes = data[2]};
  const Bytes stored(data + 5, size - 5);
  const size_t expanded = Load<uint16_t>(data + 3);
  const auto whole = Expand(codec, expanded, stored, kMiB);
  const auto windowed = Expand(codec, expanded, stored, 1 + size_t{data[1]});
  // zstd is stricter about a frame's window when it has to keep one, so either alone may refuse.
  if (whole && windowed && *whole != *windowed) std::abort();
  if (codec.compression != ChunkCodec::Compression::kZstd && whole != windowed) std::abort();
  return 0;
}
