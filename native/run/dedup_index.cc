#include "run/dedup_index.h"

#include <algorithm>

#include "base/error.h"
#include "storage/files.h"
#include "storage/object_store.h"

namespace tensorkeep {

ChunkFetcher::ChunkFetcher(Source& source, size_t read_ahead)
    : source_(source), read_ahead_(std::min<size_t>(read_ahead, kMaxChunkBytes)) {}

void ChunkFetcher::InRuns(Source& source, size_t count,
                          const std::function<void(size_t, ChunkFetcher&)>& visit) {
  // Each holds a chunk beyond the memory budget.
  constexpr size_t kMaxRuns = 4;
  const size_t runs = std::min(DivideRoundingUp(count, size_t{8}), kMaxRuns);
  SeveralAtOnce(runs, [&](size_t run) {
    ChunkFetcher fetcher(source);
    for (size_t i = count * run / runs; i < count * (run + 1) / runs; ++i) visit(i, fetcher);
  });
}

Bytes ChunkFetcher::Fetch(const std::string& path, const ChunkPlace& place) {
  if (path != path_) {
    file_ = source_.Open(path, Caching::kDirect);
    held_size_ = 0;
  }
  path_ = path;
  if (!file_) return {};
  if (buffer_.bytes().empty()) buffer_ = Pages(kMaxChunkBytes + 64 * kKiB);
  if (buffer_.bytes().empty()) throw std::bad_alloc();
  const uint64_t end = place.offset + place.length;
  if (place.offset < held_offset_ || end > held_offset_ + held_size_) {
    held_offset_ = place.offset - place.offset % kDirectAlignment;
    held_size_ = 0;  // In case the read fails.
    const size_t wanted = std::max<size_t>(end - held_offset_, read_ahead_);
    held_size_ =
        ReadAll(*file_, held_offset_, buffer_.bytes().first(RoundUp(wanted, kDirectAlignment)));
  }
  const Bytes chunk = buffer_.bytes().subspan(place.offset - held_offset_, place.length);
  if (end > held_offset_ + held_size_ || !ChunkCodec::MatchesChecksum(chunk, place.checksum))
    throw Corrupt(path, " is damaged at byte ", place.offset);
  return chunk;
}

}  // namespace tensorkeep
