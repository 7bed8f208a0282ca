#pragma once

#include <atomic>
#include <vector>

#include "base/bytes.h"
#include "codec/crc32.h"
#include "format/reader.h"
#include "restore/held_chunks.h"
#include "restore/read_target.h"
#include "restore/zip_descriptor.h"
#include "scheduler/chunk_cache.h"

namespace tensorkeep {

// FreshPages gets the new tensors of a restore onto huge pages, which the system provides about
// four times as fast as small ones.
//
// The tensors are ordinary ArrayBuffers, so that they can be transferred to a worker. The allocator
// lays those side by side, each after a header that it has written. A huge page within one tensor
// comes by itself, once advised. One that spans a header has to be asked for.
class FreshPages {
 public:
  FreshPages() = default;
  explicit FreshPages(std::vector<MutableBytes> tensors);

  // Call before a part of a tensor is written. Thread-safe.
  void Prepare(Bytes part);

 private:
  std::vector<uint8_t*> spanning_;           // The huge pages that span a header, in order.
  std::vector<std::atomic<bool>> is_asked_;  // For each of those.
};

// A range of a file that decodes to a chunk or a part of one.
struct Piece {
  enum class Kind {
    kVerbatim,  // The stored bytes are the elements.
    kPacked,    // The elements are stored in fewer bits.
    kEncoded,   // The chunk is decoded in one go.
    kStreamed,  // The chunk is too large for that.
  };

  Kind kind;
  const StoredChunk* stored;
  const ReadTarget* target;
  ChunkPart part;
  uint64_t offset;
  uint64_t length;
  uint8_t* destination =
      nullptr;                  // Where the chunk is decoded straight into its target, if anywhere.
  Crc32Check* check = nullptr;  // Shared by the pieces of a seekable chunk that is read whole.
  HeldChunks* held = nullptr;   // What is to hear of its delivery, if anything.
  bool may_be_held = false;     // Whether its target was last filled with an equal chunk.
  uint8_t first_bit = 0;        // Where packed elements start in its first byte.
  // Whether it is a small part of a local file, which is read by itself and through the page cache.
  bool is_scattered = false;

  // A Cached is a piece's place in the cache. Its job pins and releases the entry.
  struct Cached {
    bool is_wanted = false;
    bool is_filled = false;  // Whether the entry holds the piece, checked and decoded.
    ChunkCache::Entry* entry = nullptr;
  };
  Cached cached;

  ChunkCache::Key KeyFor(uint64_t owner) const {
    return {owner, reinterpret_cast<uintptr_t>(stored), part.first};
  }

  // Whether a ZipDescriptor checks it, which it does only for a streamed piece.
  bool HasDescriptor() const { return part.type->codec.check == ChunkCodec::Check::kZipDescriptor; }
};

// Pieces that lie side by side in one file, scattered ones, or a single streamed one, on their way
// to their targets. Lend it memory, and call Compare, Read and Decode as it asks. Not thread-safe.
class Extent {
 public:
  enum class Step { kCompare, kRead, kDecode, kDone };

  Extent(const OpenCheckpoint& checkpoint, Piece& first);

  // Takes the piece that follows its last in their list, unless that is too far away or too much.
  bool TryToAdd(const Piece& piece, size_t size_limit);

  uint32_t file() const { return pieces_[0].stored->file; }
  uint64_t offset() const { return offset_; }
  const Piece& first_piece() const { return pieces_[0]; }
  std::span<Piece> pieces() { return pieces_; }
  size_t memory_needed() const { return size_ + scratch_bytes_; }

  Step next() const { return next_; }
  // Ends the extent if its targets hold all of its pieces already. Needs no memory.
  void Compare();
  void Read();
  // Takes the place of Read if the cache has all of its pieces. It then needs no memory.
  bool TryToSkipRead();
  // Whether decoding is so short that waking another thread for it would take longer.
  bool IsQuickToDecode() const;
  // The uploads read `memory`, so they must end before the next step.
  void Decode(Uploads& uploads, FreshPages& pages);

  MutableBytes memory;  // Aligned for direct reads.
  // What Decode has found and done. The caller takes these away.
  std::vector<Damage> damage;
  uint64_t bytes_done = 0;

 private:
  struct Decoded {
    ChunkPart part;
    const uint8_t* bytes;
  };

  struct Stream {
    explicit Stream(const Piece& piece)
        : decoder(piece.part.type->codec, piece.HasDescriptor() ? kEndlessStream : piece.part.size,
                  piece.stored->checksum.value_or(0)),
          position(piece.offset) {}

    ChunkStream decoder;
    ZipDescriptor descriptor;
    uint64_t position;     // The offset of the first byte that the decoder has not taken.
    size_t delivered = 0;  // The chunk's bytes that are delivered.
    size_t filled = 0;     // The bytes in the window that follows those.
  };

  void Include(const Piece& piece);
  void ReadScattered();
  Decoded DecodePiece(Piece& piece, size_t at, uint8_t* scratch) const;
  std::optional<Decoded> DecodeWindow(const Piece& piece);
  bool CheckPadding(const Piece& piece);

  const OpenCheckpoint* checkpoint_;
  std::span<Piece> pieces_;
  uint64_t offset_;  // The offset of the next or the last read.
  size_t size_ = 0;
  size_t scratch_bytes_ = 0;  // Room to decode what is not one range of its target.
  size_t kept_bytes_ = 0;     // How much of that holds decoded pieces for their uploads.
  size_t decoded_bytes_ = 0;
  Step next_;
  size_t size_read_ = 0;
  std::optional<Error> read_error_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tensorkeep
