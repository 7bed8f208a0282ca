#include "restore/extent.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep {

FreshPages::FreshPages(std::vector<MutableBytes> tensors) {
  // Smaller tensors lie among other objects, in memory that is in use already.
  constexpr size_t kMinTensor = 128 * kKiB;
  constexpr ptrdiff_t kMaxGap = 16 * kKiB;
  std::erase_if(tensors, [](MutableBytes tensor) { return tensor.size() < kMinTensor; });
  std::ranges::sort(tensors, std::less(), &MutableBytes::data);
  const auto end_of = [&](size_t i) { return tensors[i].data() + tensors[i].size(); };
  for (size_t first = 0, last = 0; first < tensors.size(); first = ++last) {
    while (last + 1 < tensors.size() && tensors[last + 1].data() - end_of(last) <= kMaxGap) ++last;
    const MutableBytes whole = HugePagesIn({tensors[first].data(), end_of(last)});
    AdviseHugePages(whole);
    for (size_t i = first; i <= last; ++i) {
      const auto offset = static_cast<size_t>(tensors[i].data() - 1 - whole.data());
      if (offset < whole.size()) spanning_.push_back(&whole[RoundDown(offset, kHugePage)]);
    }
  }
  is_asked_ = std::vector<std::atomic<bool>>(spanning_.size());
}

void FreshPages::Prepare(Bytes part) {
  const auto is_before = [&](const uint8_t* page) { return page + kHugePage <= part.data(); };
  auto page = std::ranges::partition_point(spanning_, is_before);
  for (const uint8_t* last = nullptr; page != spanning_.end() && *page < part.data() + part.size();
       last = *page++) {
    if (*page != last && !is_asked_[page - spanning_.begin()].exchange(true)) MakeHugePage(*page);
  }
}

namespace {

// How much of a streamed chunk is read at a time, and how much is decoded.
constexpr size_t kWindowBytes = 2 * kMiB;

constexpr size_t kMaxScatteredBytes = 256 * kKiB;

uint64_t EndOf(const Piece& piece) { return piece.offset + piece.length + piece.stored->padding; }

// Collects a chunk of a strided view from the range that it spans.
void GatherView(const ChunkPart& part, Bytes range, uint8_t* chunk) {
  const ChunkGrid& grid = part.type->grid;
  const Box box = grid.BoxOf(part.chunk);
  Region region{.run_bytes = grid.item_size()};
  for (size_t axis = grid.rank(), dense = grid.item_size(); axis-- > 0; dense *= box.shape[axis]) {
    const size_t count = std::min(box.shape[axis], grid.bounds()[axis] - box.start[axis]);
    const size_t stride = part.type->codec.strides.at(axis);
    if (count == 1) continue;
    if (region.axes.empty() && stride == region.run_bytes && dense == stride) {
      region.run_bytes *= count;
    } else {
      region.axes.push_back({count, stride, dense});
    }
  }
  if (region.from_span() > range.size()) throw Corrupt("it reaches past its storage");
  const auto copy_runs = [&](auto size) {
    region.ForEachRun([&](size_t from, size_t to) { std::memcpy(chunk + to, &range[from], size); });
  };
  // With a constant size, each copy is one instruction and not a call.
  if (region.run_bytes == 2) return copy_runs(std::integral_constant<size_t, 2>());
  if (region.run_bytes == 4) return copy_runs(std::integral_constant<size_t, 4>());
  copy_runs(region.run_bytes);
}

size_t ScratchFor(const Piece& piece) {
  if (piece.destination != nullptr || piece.kind == Piece::Kind::kVerbatim) return 0;
  return piece.kind == Piece::Kind::kStreamed ? std::min(kWindowBytes, piece.part.size)
                                              : piece.part.size;
}

// The next piece may not have this much of the scratch memory, since a GPU is yet to read it.
size_t KeptFor(const Piece& piece) { return piece.target->IsUploaded() ? ScratchFor(piece) : 0; }

}  // namespace

Extent::Extent(const OpenCheckpoint& checkpoint, Piece& first)
    : checkpoint_(&checkpoint),
      pieces_(&first, 0),
      offset_(RoundDown(first.offset, kDirectAlignment)),
      next_(first.may_be_held ? Step::kCompare : Step::kRead) {
  Include(first);
}

bool Extent::TryToAdd(const Piece& piece, size_t size_limit) {
  if (piece.is_scattered != pieces_[0].is_scattered) return false;
  if (piece.is_scattered) {
    const bool fits = piece.stored->file == file() && size_ + piece.length <= kMaxScatteredBytes;
    if (fits) Include(piece);
    return fits;
  }
  // Both limits keep a task short: the first for reading, the second for decoding.
  if (RoundUp(EndOf(piece), kDirectAlignment) - offset_ > size_limit ||
      decoded_bytes_ + piece.part.size > 2 * kMaxChunkBytes || piece.stored->file != file() ||
      piece.offset > offset_ + size_ + kDirectAlignment || piece.kind == Piece::Kind::kStreamed ||
      pieces_[0].kind == Piece::Kind::kStreamed || piece.may_be_held != pieces_[0].may_be_held ||
      kept_bytes_ + ScratchFor(piece) > kMaxChunkBytes) {
    return false;
  }
  Include(piece);
  return true;
}

void Extent::Include(const Piece& piece) {
  pieces_ = {pieces_.data(), pieces_.size() + 1};
  decoded_bytes_ += piece.part.size;
  if (piece.is_scattered) {
    size_ += piece.length;
  } else {
    size_ = std::max<uint64_t>(size_, RoundUp(EndOf(piece), kDirectAlignment) - offset_);
    if (piece.kind == Piece::Kind::kStreamed) size_ = std::min(size_, kWindowBytes);
    size_ = std::max(size_, kDirectAlignment);
  }
  scratch_bytes_ = std::max(scratch_bytes_, kept_bytes_ + ScratchFor(piece));
  kept_bytes_ += KeptFor(piece);
}

void Extent::Compare() {
  const bool is_held = std::ranges::all_of(pieces_, [&](const Piece& piece) {
    return piece.held->Holds({checkpoint_->index, *piece.stored, *piece.target});
  });
  next_ = is_held ? Step::kDone : Step::kRead;
}

void Extent::Read() {
  next_ = Step::kDecode;
  try {
    if (pieces_[0].is_scattered) return ReadScattered();
    size_read_ = checkpoint_->ReadData(file(), offset_, memory.first(size_));
  } catch (const Error& error) {
    read_error_ = error;  // A bad sector costs these arrays, not the others.
  }
}

// The pieces follow one another in `memory`, with no gaps.
void Extent::ReadScattered() {
  const std::shared_ptr<File> open = checkpoint_->files->Open(file(), Caching::kCached);
  for (const Piece& piece : pieces_) {
    const size_t size = ReadAll(*open, piece.offset, memory.subspan(size_read_, piece.length));
    size_read_ += size;
    if (size < piece.length) break;
  }
  checkpoint_->files->CheckNotRewritten(file(), *open);
}

bool Extent::TryToSkipRead() {
  if (!std::ranges::all_of(pieces_, [](const Piece& piece) { return piece.cached.is_filled; }))
    return false;
  next_ = Step::kDecode;
  return true;
}

bool Extent::IsQuickToDecode() const {
  return std::ranges::all_of(
      pieces_, [](const Piece& piece) { return piece.is_scattered && !piece.target->cast; });
}

void Extent::Decode(Uploads& uploads, FreshPages& pages) {
  next_ = Step::kDone;
  uint8_t* scratch = memory.empty() ? nullptr : memory.data() + size_;
  size_t packed = 0;
  for (Piece& piece : pieces_) {
    const size_t at =
        piece.is_scattered ? std::exchange(packed, packed + piece.length) : piece.offset - offset_;
    pages.Prepare(RangeOf(piece.part, *piece.target));
    std::optional<Decoded> decoded;
    try {
      if (!piece.cached.is_filled) {
        if (read_error_) throw Error(*read_error_);
        if (std::min<uint64_t>(at + piece.length, size_) > size_read_)
          throw Corrupt("the file ends before it does");
      }
      decoded = piece.kind == Piece::Kind::kStreamed ? DecodeWindow(piece)
                                                     : DecodePiece(piece, at, scratch);
    } catch (const Error& error) {
      const StoredChunk& chunk = *piece.stored;
      const ChunkGrid& grid = piece.part.type->grid;
      const std::string name = piece.part.type->codec.IsSeekable() || grid.is_tile()
                                   ? "the data"
                                   : "chunk c" + grid.Coordinates(chunk.number);
      damage.push_back({checkpoint_->files->NameOf(chunk.file),
                        error.In(Concat(name, " at byte ", chunk.offset)), piece.target->array});
      bytes_done += piece.part.size;
    }
    if (!decoded) continue;
    const auto& [part, bytes] = *decoded;
    try {
      if (piece.destination == nullptr || piece.target->data == nullptr)
        Deliver(part, bytes, *piece.target, uploads);
      if (piece.held != nullptr)
        piece.held->NoteDelivered({checkpoint_->index, *piece.stored, *piece.target});
    } catch (const Error& error) {
      if (!piece.target->cast || error.code() != Code::kLimit) throw;
      damage.push_back({"", error, piece.target->array, true});
    }
    scratch += KeptFor(piece);
    bytes_done += part.IsWhole() ? part.type->grid.BytesInside(part.chunk) : part.size;
    if (piece.stored->padding > 0 && size_read_ >= at + piece.length && !CheckPadding(piece))
      piece.cached.is_filled = false;  // The next read is to find the damage too.
  }
  if (next_ == Step::kDone) stream_.reset();
}

Extent::Decoded Extent::DecodePiece(Piece& piece, size_t at, uint8_t* scratch) const {
  uint8_t* const kept = piece.cached.entry != nullptr ? piece.cached.entry->memory.data() : nullptr;
  if (piece.cached.is_filled) return {piece.part, kept};
  if (kept != nullptr) scratch = kept;
  const Bytes encoded = memory.subspan(at, piece.length);
  if (piece.check != nullptr) piece.check->Add(piece.offset - piece.stored->offset, encoded);
  if (piece.kind == Piece::Kind::kVerbatim && kept == nullptr) return {piece.part, encoded.data()};
  const MutableBytes chunk(piece.destination != nullptr ? piece.destination : scratch,
                           piece.part.size);
  const ChunkCodec& codec = piece.part.type->codec;
  if (piece.kind == Piece::Kind::kVerbatim) {
    std::ranges::copy(encoded, chunk.data());
  } else if (piece.kind == Piece::Kind::kPacked) {
    codec.packing.Unpack(encoded.data(), piece.first_bit,
                         chunk.size() / piece.part.type->grid.item_size(), chunk.data());
  } else if (!codec.strides.empty()) {
    GatherView(piece.part, encoded, chunk.data());
  } else {
    codec.Decode(encoded, piece.stored->checksum, chunk, piece.destination != nullptr);
  }
  piece.cached.is_filled = kept != nullptr;
  return {piece.part, chunk.data()};
}

std::optional<Extent::Decoded> Extent::DecodeWindow(const Piece& piece) {
  if (!stream_) stream_ = std::make_unique<Stream>(piece);
  Stream& stream = *stream_;
  const uint64_t end = piece.offset + piece.length;
  Bytes input =
      memory.first(std::min<uint64_t>(size_, end - offset_)).subspan(stream.position - offset_);
  ChunkPart part = piece.part;
  part.first = stream.delivered;
  part.size = std::min(kWindowBytes, piece.part.size - part.first);
  const MutableBytes window(
      piece.destination != nullptr ? piece.destination + part.first : &memory[size_], part.size);

  const size_t offered = input.size();
  stream.filled += stream.decoder.Expand(input, window.subspan(stream.filled));
  if (piece.HasDescriptor() && part.size == 0 && stream.descriptor.Check(stream.decoder, input))
    return std::nullopt;
  stream.position += offered - input.size();
  const bool is_full = part.size > 0 && stream.filled == part.size;
  if (is_full) {
    if (piece.HasDescriptor()) stream.descriptor.Add(window);
    stream.delivered += std::exchange(stream.filled, 0);
    next_ = Step::kDecode;
    return Decoded{part, window.data()};
  }
  if (stream.position == end) {
    stream.decoder.Finish();
  } else {
    offset_ = stream.position;
    next_ = Step::kRead;
  }
  return std::nullopt;
}

bool Extent::CheckPadding(const Piece& piece) {
  const Bytes rest = memory.first(size_read_).subspan(piece.offset + piece.length - offset_);
  const Bytes padding = rest.first(std::min<size_t>(rest.size(), piece.stored->padding));
  if (std::ranges::all_of(padding, [](uint8_t byte) { return byte == 0; })) return true;
  damage.push_back({checkpoint_->files->NameOf(piece.stored->file),
                    Corrupt("the padding before byte ", EndOf(piece), " is not zero")});
  return false;
}

}  // namespace tensorkeep
