#include "restore/compare_job.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "codec/crc32c.h"
#include "commit/repository.h"
#include "storage/files.h"

namespace tensorkeep {

// A Window is the part of one side's files that is in memory.
class CompareJob::Window {
 public:
  Window(const OpenCheckpoint& checkpoint, size_t side, MutableBytes memory)
      : checkpoint_(checkpoint), side_(side), memory_(memory) {}

  // Some bytes of the first range, from its byte `at` on. A read brings along the ranges that
  // follow it in the file.
  Bytes From(std::span<const Range> ahead, uint64_t at) {
    const uint64_t start = StartOf(ahead[0]) + at;
    const uint32_t file = ahead[0].chunks[side_]->file;
    if (file != file_ || start < offset_ || start >= offset_ + size_) {
      file_ = file;
      offset_ = RoundDown(start, kDirectAlignment);
      uint64_t end = StartOf(ahead[0]);
      for (const Range& range : ahead) {
        if (range.chunks[side_]->file != file || StartOf(range) - end > kDirectAlignment ||
            end >= offset_ + memory_.size())
          break;
        end = StartOf(range) + range.size;
      }
      const size_t size =
          std::min<uint64_t>(RoundUp(end, kDirectAlignment) - offset_, memory_.size());
      size_ = 0;  // The read may throw.
      size_ = checkpoint_.ReadData(file, offset_, memory_.first(size));
      if (start >= offset_ + size_) throw Corrupt("the file ends before it does");
    }
    return Bytes(memory_).first(size_).subspan(start - offset_);
  }

 private:
  uint64_t StartOf(const Range& range) const { return range.chunks[side_]->offset + range.first; }

  const OpenCheckpoint& checkpoint_;
  const size_t side_;
  const MutableBytes memory_;
  uint32_t file_ = 0;
  uint64_t offset_ = 0;
  size_t size_ = 0;
};

// Two small windows stay in the processor's cache. A server needs fewer and larger requests.
CompareJob::CompareJob(Checkpoints checkpoints, std::span<const uint32_t> arrays)
    : checkpoints_(std::move(checkpoints)),
      arrays_(arrays.begin(), arrays.end()),
      window_bytes_(IsLocal(checkpoints_[0]->files->directory()) &&
                            IsLocal(checkpoints_[1]->files->directory())
                        ? 256 * kKiB
                        : kMaxChunkBytes),
      differing_(arrays.size() / 2) {
  order.storage = StorageNameOf(checkpoints_[0]->files->directory());
}

std::vector<std::vector<size_t>> CompareJob::Differing() const {
  std::vector<std::vector<size_t>> differing = differing_;
  for (const Range& range : ranges_) {
    if (!range.is_equal) differing[range.pair].push_back(range.chunks[0]->number);
  }
  for (std::vector<size_t>& chunks : differing) {
    std::ranges::sort(chunks);
    chunks.erase(std::unique(chunks.begin(), chunks.end()), chunks.end());
  }
  return differing;
}

std::optional<Task> CompareJob::Next(Lane lane) {
  if (lane != Lane::kIo || Finished()) return std::nullopt;
  if (!planned_) {
    if (std::exchange(planning_, true)) return std::nullopt;
    return Task{.run = [this] { Plan(); },
                .finish = [this]() REQUIRES(engine_lock) { planned_ = true; }};
  }
  const MutableBytes memory = TryTakeTransfer(2 * window_bytes_);
  if (memory.empty()) return std::nullopt;
  const size_t first = next_range_;
  uint64_t bytes = 0;
  while (next_range_ < ranges_.size() && bytes < kMaxChunkBytes)
    bytes += ranges_[next_range_++].size;
  const std::span<Range> ranges = std::span(ranges_).subspan(first, next_range_ - first);
  return Task{.run = [this, ranges, memory] { Compare(ranges, memory); },
              .finish =
                  [this, bytes, lent = memory]() REQUIRES(engine_lock) mutable {
                    AddProgress(bytes);
                    GiveTransfer(lent);
                  }};
}

void CompareJob::Plan() {
  const ArrayIndex& first = checkpoints_[0]->index;
  const ArrayIndex& second = checkpoints_[1]->index;
  const auto place_of = [](const StoredChunk& chunk) {
    return std::tuple(chunk.tile, chunk.number, chunk.first);
  };
  for (size_t pair = 0; pair < differing_.size(); ++pair) {
    const uint32_t array = arrays_[2 * pair];
    const uint32_t other = arrays_[2 * pair + 1];
    if (array >= first.arrays.size() || other >= second.arrays.size())
      throw Error(Code::kInvalidArgument, "there is no such array");
    const std::span<const StoredChunk> a = first.ChunksOf(array);
    const std::span<const StoredChunk> b = second.ChunksOf(other);
    if (std::ranges::equal(a, b, {}, place_of, place_of)) {
      for (size_t i = 0; i < a.size(); ++i) AddChunk(pair, a[i], b[i]);
      continue;
    }
    for (const std::span<const StoredChunk> side : {a, b}) {
      for (const StoredChunk& chunk : side) differing_[pair].push_back(chunk.number);
    }
  }
  std::ranges::stable_sort(ranges_, {}, [](const Range& range) {
    return std::pair(range.chunks[0]->file, range.chunks[0]->offset);
  });
}

void CompareJob::AddChunk(size_t pair, const StoredChunk& a, const StoredChunk& b) {
  const ChunkCodec& codec = checkpoints_[0]->index.TypeOf(a).codec;
  const bool has_crc32 = codec.check == ChunkCodec::Check::kCrc32;
  // The checksum of a compressed member of a zip file is of what it expands to.
  const bool needs_decoding =
      (has_crc32 && !codec.IsSeekable()) || codec.check == ChunkCodec::Check::kZipDescriptor;
  const bool is_zeros = a.file == StoredChunk::kZeros;
  if (a.length != b.length || a.checksum.value_or(0) != b.checksum.value_or(0) || needs_decoding ||
      is_zeros != (b.file == StoredChunk::kZeros))
    return differing_[pair].push_back(a.number);
  if (is_zeros || (a.offset == b.offset && IsOneFile(a.file, b.file))) return;
  if (!codec.IsSeekable()) return ranges_.push_back({{&a, &b}, pair, 0, a.length});
  Crc32Check* check = has_crc32 ? &checks_.emplace_back(a.length, a.checksum.value_or(0)) : nullptr;
  for (uint64_t at = 0; at < a.length; at += kMaxChunkBytes)
    ranges_.push_back(
        {{&a, &b}, pair, at, std::min<uint64_t>(kMaxChunkBytes, a.length - at), check});
}

// The name of a data file of ours is random, and follows it into each step that links or copies it.
// A copy on a disk or a web server may have been damaged since, so only a link or a store's own
// copy counts.
bool CompareJob::IsOneFile(uint32_t a, uint32_t b) {
  const auto [known, is_new] = is_one_file_.try_emplace({a, b}, false);
  if (!is_new) return known->second;
  const auto& [first, second] = checkpoints_;
  if (first->kind != OpenCheckpoint::Kind::kOwn || second->kind != OpenCheckpoint::Kind::kOwn)
    return false;
  const std::string name = first->files->NameOf(a);
  const std::string path = JoinPath(first->files->directory(), name);
  const std::string other = JoinPath(second->files->directory(), name);
  if (name != second->files->NameOf(b) || StorageNameOf(path) != StorageNameOf(other)) return false;
  if (!IsLocal(path)) return known->second = dynamic_cast<Repository*>(&SourceFor(path)) != nullptr;
  const FileInfo info = SourceFor(path).Stat(path);
  return known->second = info.exists() && info == SourceFor(other).Stat(other);
}

void CompareJob::Compare(std::span<Range> ranges, MutableBytes memory) const {
  Window a(*checkpoints_[0], 0, memory.first(window_bytes_));
  Window b(*checkpoints_[1], 1, memory.subspan(window_bytes_, window_bytes_));
  for (size_t i = 0; i < ranges.size(); ++i) {
    try {
      ranges[i].is_equal = IsEqual(ranges.subspan(i), a, b);
    } catch (const Error&) {
      ranges[i].is_equal = false;
    }
  }
}

bool CompareJob::IsEqual(std::span<const Range> ahead, Window& a, Window& b) const {
  const Range& range = ahead[0];
  const StoredChunk& chunk = *range.chunks[0];
  const bool has_crc32c =
      checkpoints_[0]->index.TypeOf(chunk).codec.check == ChunkCodec::Check::kCrc32c;
  std::array<uint8_t, sizeof(uint32_t)> trailer{};
  if (has_crc32c && range.size < trailer.size()) return false;
  const uint64_t body = range.size - (has_crc32c ? trailer.size() : 0);
  uint32_t crc32c = 0;
  for (uint64_t at = 0; at < range.size;) {
    const Bytes one = a.From(ahead, at);
    const Bytes other = b.From(ahead, at);
    const Bytes bytes = one.first(
        std::min<uint64_t>({one.size(), other.size(), (at < body ? body : range.size) - at}));
    if (std::memcmp(bytes.data(), other.data(), bytes.size()) != 0) return false;
    if (range.check != nullptr) range.check->Add(range.first + at, bytes);
    if (has_crc32c && at < body) crc32c = Crc32c(bytes, crc32c);
    if (at >= body) std::ranges::copy(bytes, &trailer[at - body]);
    at += bytes.size();
  }
  return !has_crc32c ||
         (crc32c == Load<uint32_t>(trailer.data()) && crc32c == chunk.checksum.value_or(crc32c));
}

}  // namespace tensorkeep
