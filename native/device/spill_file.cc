#include "device/spill_file.h"

#include <utility>

#include "base/random_id.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// How long one run through a buffer would be, if a region's runs are short and close together on
// the side that `stride` picks: a system call for each would be slow.
std::optional<size_t> SpanOfShortRuns(const Region& region, size_t Region::Axis::*stride) {
  size_t span = region.run_bytes;
  for (const Region::Axis& axis : region.axes) span += (axis.count - 1) * (axis.*stride);
  if (region.axes.empty() || region.run_bytes >= 64 * kKiB || span > 16 * kMiB) return std::nullopt;
  return span;
}

class SpillFile : public Memory {
 public:
  SpillFile(Device& device, size_t size, std::unique_ptr<File> file)
      : Memory(&device, size), file_(std::move(file)) {
    CountAs(MemoryKind::kDisk);
  }

  uint8_t* address() const override { return nullptr; }

  void CopyToHost(const Region& region, uint8_t* host) const override {
    if (const std::optional<size_t> span = SpanOfShortRuns(region, &Region::Axis::from_stride)) {
      std::vector<uint8_t> buffer(*span);
      Region buffered = region;
      Read(std::exchange(buffered.from_offset, 0), buffer);
      return CopyRegion(buffered, buffer.data(), host);
    }
    region.ForEachRun([&](size_t from, size_t to) { Read(from, {host + to, region.run_bytes}); });
  }

  void CopyFromHost(const Region& region, const uint8_t* host) override {
    // Gaps between the runs are another copy's to fill.
    if (SpanOfShortRuns(region, &Region::Axis::to_stride) == region.bytes()) {
      std::vector<uint8_t> buffer(region.bytes());
      Region buffered = region;
      buffered.to_offset = 0;
      CopyRegion(buffered, host, buffer.data());
      return WriteAll(*file_, region.to_offset, buffer);
    }
    region.ForEachRun([&](size_t from, size_t to) {
      WriteAll(*file_, to, {host + from, region.run_bytes});
    });
  }

 private:
  void Read(size_t offset, MutableBytes into) const {
    for (size_t done = 0; done < into.size();) {
      const size_t size = file_->ReadSome(offset + done, into.subspan(done));
      if (size == 0) throw Error(Code::kIo, "a spill file is shorter than its tensor");
      done += size;
    }
  }

  const std::unique_ptr<File> file_;
};

}  // namespace

std::shared_ptr<Memory> AllocateSpillFile(Device& device, size_t size, Storage& storage,
                                          const std::string& directory) {
  const std::string path = JoinPath(directory, Concat("tensorkeep-spill-", RandomId()));
  std::unique_ptr<File> file = storage.Create(path, Caching::kCached);
  storage.Remove(path, FileInfo::Kind::kOther);
  return std::make_shared<SpillFile>(device, size, std::move(file));
}

}  // namespace tensorkeep
