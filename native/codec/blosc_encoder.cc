#include <algorithm>
#include <array>
#include <vector>

#include "codec/blosc.h"
#include "codec/plane_sample.h"
#include "codec/shuffle.h"
#include "codec/zstd_frame.h"

namespace tensorkeep::blosc {
namespace {

constexpr size_t kMaxWidth = 8;
constexpr size_t kMaxPlane = 128 * kKiB;  // One zstd block, so one Huffman table.
constexpr size_t kMaxBlock = 512 * kKiB;  // Stays in a core's cache between shuffle and zstd.
constexpr size_t kLengthSize = sizeof(uint32_t);

// Which codings are worth trying on a stream. With neither, it is stored as it is.
struct Trials {
  bool entropy = false;
  bool matches = false;
};

class Encoder {
 public:
  Encoder(Bytes in, size_t width, int level, MutableBytes out)
      : in_(in),
        width_(width),
        level_(std::max(level, 1)),
        sampling_(level == kAutoLevel),
        out_(out) {
    thread_local std::vector<uint8_t> scratch(kMaxBlock + kMaxPlane);
    planes_scratch_ = MutableBytes(scratch).first(kMaxBlock);
    trial_scratch_ = MutableBytes(scratch).last(kMaxPlane);
  }

  size_t Run() {
    // In a small chunk the probe would take as long as the encoding. Runs are noticed without it.
    const bool repeats = in_.size() > 8 * kKiB && ProbeRepeats();
    size_t size = WritePlanes(repeats);
    // Shuffling cuts each repeat into one short piece per plane, so data that is made of repeats
    // can be smaller without it.
    if ((repeats || met_runs_) && ProbeBeats(size)) {
      const std::optional<size_t> unshuffled = WriteUnshuffled(size + in_.size() / 200);
      size = unshuffled ? *unshuffled : WritePlanes(repeats);
    }
    return size < kHeaderSize + in_.size() ? size : WriteVerbatim();
  }

 private:
  Bytes Probe() const {
    const size_t size = std::min(in_.size(), std::clamp(in_.size() / 8, 64 * kKiB, kMaxBlock));
    return in_.subspan((in_.size() - size) / 2, size);
  }

  bool ProbeRepeats() const {
    const Bytes probe = Probe();
    const std::optional<size_t> size = ZstdCompressMatchesOnly(probe, planes_scratch_);
    return size && *size < probe.size() - probe.size() / 100;
  }

  // The margin allows for the probe starting with no history to match against.
  bool ProbeBeats(size_t planes_size) const {
    const Bytes probe = Probe();
    const std::optional<size_t> size = ZstdCompress(probe, planes_scratch_, level_);
    return size && *size * in_.size() < (planes_size + planes_size / 8) * probe.size();
  }

  size_t WriteHeader(uint8_t flags, size_t block_size, size_t encoded_size) {
    out_[0] = kFormatVersion;
    out_[1] = kZstdFormatVersion;
    out_[2] = flags | kZstd;
    out_[3] = static_cast<uint8_t>(width_);
    Store(&out_[4], static_cast<uint32_t>(in_.size()));
    Store(&out_[8], static_cast<uint32_t>(block_size));
    Store(&out_[12], static_cast<uint32_t>(encoded_size));
    return encoded_size;
  }

  size_t WriteVerbatim() {
    std::ranges::copy(in_, &out_[kHeaderSize]);
    return WriteHeader(kVerbatim, in_.size(), kHeaderSize + in_.size());
  }

  // One block of one stream. Gives up, with `out_` partly written, past `limit` bytes.
  std::optional<size_t> WriteUnshuffled(size_t limit) {
    constexpr size_t kFrameAt = kHeaderSize + 2 * kLengthSize;
    const std::optional<size_t> size =
        ZstdCompress(in_, out_.subspan(kFrameAt, in_.size() - 1), level_);
    if (!size || kFrameAt + *size > limit) return std::nullopt;
    Store(&out_[kHeaderSize], static_cast<uint32_t>(kFrameAt - kLengthSize));
    Store(&out_[kFrameAt - kLengthSize], static_cast<uint32_t>(*size));
    return WriteHeader(kUnsplit, in_.size(), kFrameAt + *size);
  }

  size_t WritePlanes(bool repeats) {
    // Equal blocks leave only a few elements to the short last one, which compresses badly.
    const size_t count = in_.size() / width_;
    const size_t whole_blocks = DivideRoundingUp(count, std::min(kMaxPlane, kMaxBlock / width_));
    const size_t block_size = count / whole_blocks * width_;
    const size_t blocks = DivideRoundingUp(in_.size(), block_size);
    end_ = kHeaderSize + blocks * kLengthSize;
    for (size_t i = 0; i < blocks; ++i) {
      Store(&out_[kHeaderSize + i * kLengthSize], static_cast<uint32_t>(end_));
      const Bytes rest = in_.subspan(i * block_size);
      if (rest.size() >= block_size && SplitsBlocks(kShuffled, width_, block_size)) {
        AppendSplitBlock(rest.first(block_size), repeats);
      } else {
        AppendUnsplitBlock(rest.first(std::min(rest.size(), block_size)));
      }
    }
    return WriteHeader(kShuffled, block_size, end_);
  }

  void AppendUnsplitBlock(Bytes block) {
    const size_t count = block.size() / width_;
    std::array<uint8_t*, kMaxWidth> planes{};
    for (size_t p = 0; p < width_; ++p) planes[p] = &planes_scratch_[p * count];
    SplitPlanes(block.data(), count, {planes.data(), width_});
    AppendStream(planes_scratch_.first(block.size()), {.matches = true});
  }

  void AppendSplitBlock(Bytes block, bool repeats) {
    const size_t count = block.size() / width_;
    std::array<Trials, kMaxWidth> trials{};
    bool has_runs = false;
    for (size_t p = 0; p < width_; ++p) {
      const PlaneSample sample = SamplePlane(block, width_, p);
      trials[p].entropy = sample.skewed;
      has_runs |= sample.has_runs;
    }
    met_runs_ |= has_runs;
    // Runs in one plane suggest order in the others, as in the low bytes of a counter.
    for (Trials& plane : trials) plane.matches = repeats || has_runs || !sampling_;

    // Leading planes that stay as they are (a float's mantissa) go straight to their place.
    std::array<uint8_t*, kMaxWidth> planes{};
    size_t placed = 0;
    for (; placed < width_ && !trials[placed].entropy && !trials[placed].matches; ++placed) {
      planes[placed] = &out_[end_ + kLengthSize];
      EndStream(count);
    }
    for (size_t p = placed; p < width_; ++p) planes[p] = &planes_scratch_[p * count];
    SplitPlanes(block.data(), count, {planes.data(), width_});
    for (size_t p = placed; p < width_; ++p) AppendStream({planes[p], count}, trials[p]);
  }

  void AppendStream(Bytes stream, Trials trials) {
    // A frame must be shorter than its input, or it would be taken for the input itself.
    const MutableBytes room = out_.subspan(end_ + kLengthSize, stream.size() - 1);
    std::optional<size_t> size;
    if (trials.matches) size = ZstdCompress(stream, room, level_);
    if (trials.entropy && !size) {
      size = ZstdCompressEntropyOnly(stream, room);
    } else if (trials.entropy && *size > stream.size() / 8) {  // Huffman needs a bit per byte.
      const std::optional<size_t> other = ZstdCompressEntropyOnly(stream, trial_scratch_);
      if (other && *other < *size) {
        std::copy_n(trial_scratch_.begin(), *other, room.begin());
        size = other;
      }
    }
    if (!size) std::ranges::copy(stream, room.data());
    EndStream(size.value_or(stream.size()));
  }

  void EndStream(size_t size) {
    Store(&out_[end_], static_cast<uint32_t>(size));
    end_ += kLengthSize + size;
  }

  const Bytes in_;
  const size_t width_;
  const int level_;
  const bool sampling_;
  const MutableBytes out_;
  MutableBytes planes_scratch_;
  MutableBytes trial_scratch_;
  size_t end_ = 0;
  bool met_runs_ = false;
};

}  // namespace

size_t EncodedBound(size_t size) {
  const size_t most_blocks = size / kMaxPlane + 2;
  return kHeaderSize + most_blocks * (1 + kMaxWidth) * kLengthSize + size;
}

size_t Encode(Bytes in, size_t width, int level, MutableBytes out) {
  return Encoder(in, width, level, out).Run();
}

}  // namespace tensorkeep::blosc
