#include "run/dedup_index.h"

#include "base/error.h"
#include "storage/files.h"

namespace tensorkeep {

ChunkFetcher::ChunkFetcher(Source& source) : source_(source) {}

Bytes ChunkFetcher::Fetch(const std::string& path, const ChunkPlace& place) {
  if (path != path_) file_ = source_.Open(path, Caching::kDirect);
  path_ = path;
  if (!file_) return {};
  if (buffer_.bytes().empty()) buffer_ = Pages(kMaxChunkBytes + 64 * kKiB);
  if (buffer_.bytes().empty()) throw std::bad_alloc();
  const size_t before = place.offset % kDirectAlignment;
  const MutableBytes range =
      buffer_.bytes().first(RoundUp(before + place.length, kDirectAlignment));
  const Bytes chunk = range.subspan(before, place.length);
  if (ReadAll(*file_, place.offset - before, range) < before + place.length ||
      !ChunkCodec::IsWhole(chunk, place.checksum)) {
    throw Corrupt(path, " is damaged at byte ", place.offset);
  }
  return chunk;
}

}  // namespace tensorkeep
