#include "device/spill_file.h"

#include <cstring>
#include <utility>

#include "base/mutex.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// How long one read would be, if a region's runs are short and close together: a system call for
// each would be slow.
std::optional<size_t> SpanOfShortRuns(const Region& region) {
  size_t span = region.run_bytes;
  for (const Region::Axis& axis : region.axes) span += (axis.count - 1) * axis.from_stride;
  if (region.axes.empty() || region.run_bytes >= 64 * kKiB || span > 16 * kMiB) return std::nullopt;
  return span;
}

class FilePart : public Memory {
 public:
  FilePart(Device& device, std::shared_ptr<File> file, uint64_t start, size_t size)
      : Memory(&device, size), file_(std::move(file)), start_(start) {
    CountAs(MemoryKind::kDisk);
  }

  uint8_t* address() const override { return nullptr; }

  void CopyToHost(const Region& region, uint8_t* host) const override {
    if (const std::optional<size_t> span = SpanOfShortRuns(region)) {
      std::vector<uint8_t> buffer(*span);
      Region buffered = region;
      Read(std::exchange(buffered.from_offset, 0), buffer);
      return CopyRegion(buffered, buffer.data(), host);
    }
    region.ForEachRun([&](size_t from, size_t to) { Read(from, {host + to, region.run_bytes}); });
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    std::vector<Run> runs;
    region.ForEachRun([&](size_t from, size_t to) {
      if (!runs.empty() && (to < runs.back().to || to - runs.back().to > kMaxStride ||
                            to - runs.front().to > kMaxSpan)) {
        Write(runs, region.run_bytes);
        runs.clear();
      }
      runs.push_back({host + from, to});
    });
    if (!runs.empty()) Write(runs, region.run_bytes);
  }

 private:
  struct Run {
    const uint8_t* from;
    size_t to;
  };

  // Short runs that lie this close are cheaper to write together, with whatever is between them.
  static constexpr size_t kMaxStride = 8 * kKiB;
  static constexpr size_t kMaxSpan = 256 * kKiB;

  void Write(std::span<const Run> runs, size_t run_bytes) {
    const size_t first = runs.front().to;
    const MutexLock lock(writing_);
    if (runs.size() == 1) return WriteAll(*file_, start_ + first, {runs.front().from, run_bytes});
    std::vector<uint8_t> span(runs.back().to + run_bytes - first);
    if (span.size() > runs.size() * run_bytes) ReadWhatIsThere(first, span);
    for (const Run& run : runs) std::memcpy(&span[run.to - first], run.from, run_bytes);
    WriteAll(*file_, start_ + first, span);
  }

  size_t ReadWhatIsThere(size_t offset, MutableBytes into) const {
    size_t done = 0;
    while (done < into.size()) {
      const size_t size = file_->ReadSome(start_ + offset + done, into.subspan(done));
      if (size == 0) break;
      done += size;
    }
    return done;
  }

  void Read(size_t offset, MutableBytes into) const {
    if (ReadWhatIsThere(offset, into) < into.size())
      throw Error(Code::kIo, "a spill file is shorter than its tensor");
  }

  Mutex writing_;  // Guards the part of the file, since a write rewrites the gaps between its runs.
  const std::shared_ptr<File> file_;
  const uint64_t start_;
};

}  // namespace

std::shared_ptr<Memory> PartOfFile(Device& device, std::shared_ptr<File> file, uint64_t start,
                                   size_t size) {
  return std::make_shared<FilePart>(device, std::move(file), start, size);
}

std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, FileSystem& disk,
                                          const std::string& directory) {
  return PartOfFile(device, CreateSpillFile(disk, directory), 0, size);
}

}  // namespace tensorkeep
