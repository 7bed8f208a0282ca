#include "restore/mapped_arrays.h"

#include <algorithm>
#include <atomic>

#include "device/host_memory.h"
#include "device/spill_file.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep {
namespace {

// Linux allows a process 65,530 mappings by default, and one that has used them up cannot allocate.
constexpr size_t kMaxMappings = 16'384;
// An array whose bytes another has too needs a mapping of its own. A smaller one is not worth that.
constexpr size_t kMinRepeatedBytes = 64 * kKiB;

std::atomic<size_t> live_mappings = 0;

// A FileRange is where an array lies in a file just as it would in memory.
struct FileRange {
  uint32_t file = 0;
  uint64_t offset = 0;
  size_t size = 0;
  size_t position = 0;  // Among the arrays that were asked for.

  uint64_t end() const { return offset + size; }
};

bool IsVerbatim(const ChunkCodec& codec) {
  return codec.compression == ChunkCodec::Compression::kNone && codec.IsPlain() &&
         codec.strides.empty() && codec.packing.kind == Packing::Kind::kNone &&
         codec.check != ChunkCodec::Check::kZipDescriptor;
}

std::optional<FileRange> FindRange(const ArrayIndex& index, uint32_t array) {
  const ArrayType& whole = index.types.at(index.arrays.at(array).type);
  std::optional<FileRange> range;
  for (const StoredChunk& chunk : index.ChunksOf(array)) {
    const ArrayType& type = index.TypeOf(chunk);
    const size_t header = type.codec.header_bytes;
    const size_t trailer = type.codec.check == ChunkCodec::Check::kCrc32c ? sizeof(uint32_t) : 0;
    const std::optional<size_t> start = type.grid.OffsetIfContiguous(chunk.number);
    if (!start || chunk.file == StoredChunk::kZeros || !IsVerbatim(type.codec) ||
        chunk.length < header + trailer) {
      return std::nullopt;
    }
    if (!range) range = FileRange{chunk.file, chunk.offset + header};
    if (chunk.file != range->file || chunk.offset + header != range->end() ||
        *start + chunk.first != range->size) {
      return std::nullopt;
    }
    range->size += chunk.length - header - trailer;
  }
  const bool fits = range && range->size > 0 && range->size == whole.grid.array_bytes() &&
                    range->offset % std::max<size_t>(whole.codec.width, 1) == 0;
  return fits ? range : std::nullopt;
}

// A Mapping holds on to a file for the arrays in it. Its addresses may outlast it.
class Mapping {
 public:
  explicit Mapping(Pages pages) : pages_(std::make_shared<Pages>(std::move(pages))) {
    ++live_mappings;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (pages_.use_count() > 1) ReplacePages(pages_->bytes());
    --live_mappings;
  }

  const std::shared_ptr<Pages>& pages() const { return pages_; }

 private:
  const std::shared_ptr<Pages> pages_;
};

class MappedArray : public AddressableMemory {
 public:
  MappedArray(std::shared_ptr<Mapping> mapping, size_t offset, size_t size)
      : AddressableMemory(nullptr, mapping->pages()->bytes().data() + offset, size),
        mapping_(std::move(mapping)) {}

  // Gives up the pages that no other array has a part of, while the rest of the mapping lives on.
  ~MappedArray() override {
    const MutableBytes own = PagesIn({address(), size()});
    if (mapping_.use_count() > 1 && !own.empty()) DiscardPages(own);
  }

  std::shared_ptr<void> reservation() const override { return mapping_->pages(); }

 private:
  const std::shared_ptr<Mapping> mapping_;
};

// Null if the file is missing or has changed. The read of its arrays then reports that.
std::shared_ptr<File> OpenUnchanged(FileSet& files, uint32_t number) {
  try {
    std::shared_ptr<File> file = files.Open(number, Caching::kCached);
    files.CheckNotRewritten(number, *file);
    return file;
  } catch (const Error&) {
    return nullptr;
  }
}

// Makes one mapping for ranges of one file, which are in order and do not overlap.
void MapTogether(FileSet& files, std::span<const FileRange> ranges,
                 std::vector<std::shared_ptr<Memory>>& memories) {
  if (live_mappings >= kMaxMappings) return;
  const std::shared_ptr<File> file = OpenUnchanged(files, ranges[0].file);
  // Touching a page past the end of a file would kill the process.
  if (!file || ranges.back().end() > file->size()) return;
  const uint64_t start = RoundDown(ranges[0].offset, PageSize());
  Pages pages;
  try {
    pages = file->Map(start, ranges.back().end() - start);
  } catch (const Error& error) {
    throw error.code() == Code::kUnsupported ? error.In(files.NameOf(ranges[0].file)) : error;
  }
  if (pages.bytes().empty()) return;
  const auto mapping = std::make_shared<Mapping>(std::move(pages));
  for (const FileRange& range : ranges)
    memories[range.position] =
        std::make_shared<MappedArray>(mapping, range.offset - start, range.size);
}

// A FileOfSet needs no descriptor of its own, and fails if the file changes. It keeps a device's
// lease.
class FileOfSet : public ReadOnlyFile {
 public:
  FileOfSet(std::shared_ptr<FileSet> files, uint32_t number, uint64_t size,
            std::shared_ptr<Device> device)
      : files_(std::move(files)), number_(number), size_(size), device_(std::move(device)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    const std::shared_ptr<File> file = files_->Open(number_, Caching::kCached);
    const size_t size = file->ReadSome(offset, into);
    files_->CheckNotRewritten(number_, *file);
    return size;
  }
  uint64_t size() const override { return size_; }

 private:
  const std::shared_ptr<FileSet> files_;
  const uint32_t number_;
  const uint64_t size_;
  const std::shared_ptr<Device> device_;
};

}  // namespace

std::vector<std::shared_ptr<Memory>> MapArrays(const OpenCheckpoint& checkpoint,
                                               std::span<const uint32_t> arrays) {
  std::vector<FileRange> ranges;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (const std::optional<FileRange> range = FindRange(checkpoint.index, arrays[i]))
      ranges.emplace_back(*range).position = i;
  }
  std::ranges::stable_sort(
      ranges, {}, [](const FileRange& range) { return std::pair(range.file, range.offset); });

  std::vector<std::vector<FileRange>> by_file;
  std::vector<FileRange> repeated;  // Equal chunks that are stored once, or views of one storage.
  for (const FileRange& range : ranges) {
    if (by_file.empty() || by_file.back().back().file != range.file) {
      by_file.push_back({range});
    } else if (range.offset >= by_file.back().back().end()) {
      by_file.back().push_back(range);
    } else if (range.size >= kMinRepeatedBytes) {
      repeated.push_back(range);
    }
  }
  std::vector<std::shared_ptr<Memory>> memories(arrays.size());
  for (const auto& of_file : by_file) MapTogether(*checkpoint.files, of_file, memories);
  for (const FileRange& range : repeated) MapTogether(*checkpoint.files, {&range, 1}, memories);
  return memories;
}

std::vector<std::shared_ptr<Memory>> ArraysInFiles(
    const std::shared_ptr<const OpenCheckpoint>& checkpoint, std::span<const uint32_t> arrays,
    const std::shared_ptr<Device>& device) {
  const ArrayIndex& index = checkpoint->index;
  if (!IsLocal(checkpoint->files->directory())) return {};
  const auto is_checked = [&](const StoredChunk& chunk) {
    return index.TypeOf(chunk).codec.check != ChunkCodec::Check::kNone;
  };
  std::vector<std::shared_ptr<Memory>> memories;
  for (const uint32_t array : arrays) {
    const std::optional<FileRange> range = FindRange(index, array);
    if (!range || std::ranges::any_of(index.ChunksOf(array), is_checked)) return {};
    const std::shared_ptr<File> file = OpenUnchanged(*checkpoint->files, range->file);
    if (!file || range->end() > file->size()) return {};
    memories.push_back(PartOfFile(
        *device, std::make_shared<FileOfSet>(checkpoint->files, range->file, file->size(), device),
        range->offset, range->size));
  }
  return memories;
}

}  // namespace tensorkeep
