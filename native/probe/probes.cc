#include "probe/probes.h"

#include <algorithm>
#include <chrono>
#include <random>

#include "base/error.h"
#include "base/random_id.h"
#include "codec/blosc.h"
#include "codec/chunk_codec.h"
#include "save/item_save.h"
#include "storage/files.h"
#include "system/pages.h"
#include "system/thread.h"

#ifdef __linux__
#include <fcntl.h>

#include "storage/posix_file.h"
#endif

namespace tensorkeep::probe {
namespace {

constexpr size_t kTransfer = 4 * kMiB;

double TimeInParallel(size_t threads, const std::function<void(size_t)>& work) {
  const auto start = std::chrono::steady_clock::now();
  ParallelFor(threads, threads, work);
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

Pages RandomPages(size_t size) {
  Pages pages(size);
  if (pages.bytes().empty()) throw std::bad_alloc();
  std::mt19937_64 random(std::random_device{}());
  for (size_t at = 0; at < size; at += 8) Store<uint64_t>(&pages.bytes()[at], random());
  return pages;
}

}  // namespace

double TimeMemcpy(std::span<const Bytes> sources, MutableBytes to, size_t threads) {
  size_t total = 0;
  for (const Bytes source : sources) total += source.size();
  if (total > to.size()) throw Error(Code::kInvalidArgument, "the destination is too small");
  return TimeInParallel(threads, [&](size_t thread) {
    const size_t share_start = total * thread / threads;
    const size_t share_end = total * (thread + 1) / threads;
    size_t at = 0;
    for (const Bytes source : sources) {
      const size_t start = std::max(at, share_start);
      const size_t end = std::min(at + source.size(), share_end);
      if (start < end) std::memcpy(&to[start], &source[start - at], end - start);
      at += source.size();
    }
  });
}

double TimeDurableWrite(const std::string& directory, size_t size, size_t files) {
  const Pages random = RandomPages(files * kTransfer);
  const size_t file_bytes = RoundUp(size / files, kDirectAlignment);
  return TimeInParallel(files, [&](size_t i) {
    const auto file = LocalFileSystem().Create(JoinPath(directory, Concat(i)), Caching::kDirect);
    for (size_t at = 0; at < file_bytes; at += kTransfer) {
      WriteAll(*file, at,
               random.bytes().subspan(i * kTransfer, std::min(kTransfer, file_bytes - at)));
    }
    file->SyncAndClose();
  });
}

double TimeColdRead(const std::string& directory) {
  DropFromPageCache(directory);
  const std::vector<std::string> names = LocalFileSystem().List(directory);
  const Pages buffers = RandomPages(names.size() * kTransfer);
  return TimeInParallel(names.size(), [&](size_t i) {
    const auto file = LocalFileSystem().Open(JoinPath(directory, names[i]), Caching::kDirect);
    for (size_t at = 0; file && at < file->size(); at += kTransfer) {
      ReadAll(*file, at, buffers.bytes().subspan(i * kTransfer, kTransfer));
    }
  });
}

CodecTimes TimeCodec(Bytes elements, size_t width) {
  const ChunkCodec codec = ChunkCodec::Own(width);
  const Pages encoded = RandomPages(RoundUp(codec.EncodedBound(kTransfer), 8));
  const Pages decoded(elements.size());
  if (decoded.bytes().empty()) throw std::bad_alloc();
  std::ranges::fill(decoded.bytes(), 1);
  CodecTimes times;
  for (size_t at = 0; at < elements.size(); at += kTransfer) {
    const Bytes chunk = elements.subspan(at, std::min(kTransfer, elements.size() - at));
    Bytes stored;
    times.encode_ms += TimeInParallel(
        1, [&](size_t) { stored = codec.Encode(chunk, blosc::kAutoLevel, encoded.bytes()); });
    times.decode_ms += TimeInParallel(1, [&](size_t) {
      codec.Decode(stored, ChunkCodec::Checksum(stored), decoded.bytes().subspan(at, chunk.size()));
    });
    times.stored_bytes += stored.size();
  }
  if (!std::ranges::equal(elements, decoded.bytes()))
    throw Corrupt("the codec has changed the data");
  return times;
}

double TimeMerge(const std::shared_ptr<const SavePlan>& plan, const std::string& directory) {
  std::vector<RankIndex> indexes(
      plan->ranks().size() - 1,
      {.files = {{}}, .digests = std::vector<uint64_t>(plan->arrays().size())});
  for (uint32_t next = 0, array = 0; array < plan->arrays().size(); ++array) {
    const ChunkGrid& grid = plan->arrays()[array].type->grid;
    const auto length = static_cast<uint32_t>(grid.chunk_bytes());
    for (uint64_t chunk = 0; chunk < grid.chunk_count(); ++chunk) {
      RankIndex& index = indexes[next++ % indexes.size()];
      index.records.push_back({array, chunk, {0, index.files[0].size, length}});
      index.files[0].size += length;
    }
  }
  ItemSave item(RepositoryFor(directory), {.plan = plan}, OutputFiles(1, 0, 0), nullptr, false);
  item.Begin(directory);
  for (size_t rank = 0; rank < indexes.size(); ++rank) {
    indexes[rank].files[0].name = Concat("d/", RandomId(), ".0");
    WriteDurably(LocalFileSystem(), RankIndexPath(directory, rank),
                 AsBytes(EncodeRankIndex(indexes[rank])));
  }
  return TimeInParallel(1, [&](size_t) {
    item.MergeRankIndexes(blosc::kAutoLevel);
    const ItemSave::Work work = item.WriteMetadata();
    TimeInParallel(work.size(), [&](size_t i) { work[i](); });
  });
}

void WarmFreeMemory(size_t size) {
  const Pages pages(size);
  for (size_t at = 0; at < pages.bytes().size(); at += 4 * kKiB) pages.bytes()[at] = 1;
}

bool DropFromPageCache([[maybe_unused]] const std::string& path) {
#ifdef __linux__
  for (const std::string& name : LocalFileSystem().List(path))
    DropFromPageCache(JoinPath(path, name));
  return posix_fadvise(OpenDescriptor(path, O_RDONLY).get(), 0, 0, POSIX_FADV_DONTNEED) == 0;
#else
  return false;
#endif
}

}  // namespace tensorkeep::probe
