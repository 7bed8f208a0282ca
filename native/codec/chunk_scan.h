#pragma once

#include <string_view>
#include <vector>

#include "codec/cast.h"
#include "codec/finite.h"
#include "vector/kernels.h"

namespace tensorkeep {

// A Fingerprint tells chunks apart by their elements. It is NH, the hash in UMAC, four times over
// with shifted keys, and applied again to its own output. Two different inputs of one size collide
// with a chance under 2^-126, unless they were chosen by someone who knows the key.
using Fingerprint = vector::Hash;

// A FingerprintKey has the keys for each level of a fingerprint.
struct FingerprintKey {
  // The key for fingerprints that never leave this process. It is random.
  static const FingerprintKey& OfProcess();

  // Equal seeds give equal keys on every platform, since steps store their fingerprints.
  static FingerprintKey FromSeed(std::string_view seed);

  std::array<vector::HashKey, 3> levels;
  uint64_t id = 0;  // Tells keys apart.
};

// A ChunkScan reads a chunk's elements for an encoder, 4 KiB at a time. While those are in the
// cache, it casts them, fingerprints them and looks for NaN. The bytes that it hashes are the very
// bytes that it hands on, even if another thread writes to the source meanwhile. Not thread-safe.
class ChunkScan {
 public:
  // The pointers may be null. They and the source must outlive the scan.
  struct Options {
    const Cast* cast = nullptr;
    const FiniteCheck* finite = nullptr;
    const FingerprintKey* key = nullptr;  // Without one, there is no fingerprint.
  };

  // A chunk has at most 64 MiB.
  explicit ChunkScan(Bytes source) : ChunkScan(source, {}) {}
  ChunkScan(Bytes source, Options options);

  // This and all offsets count the bytes after the cast.
  size_t size() const { return size_; }

  // Splits a range into `width` byte planes that lie `stride` apart. The range begins at a multiple
  // of vector::kTileBytes, and ends at one or with the chunk. Each plane needs room for
  // vector::kTileUnit more bytes. A range may be read again.
  void Split(size_t offset, size_t size, size_t width, uint8_t* planes, size_t stride);

  // Reads the whole chunk, only for its fingerprint and its kinds of number.
  void Skim() { Split(0, size_, 0, nullptr, 0); }

  // The source of a range that is going to be split, to be fetched while `symbols` bytes are coded.
  vector::ReadAhead AheadOf(size_t offset, size_t size, size_t symbols) const;

  // A hash of the first few elements. Chunks that differ in it need no fingerprint to tell so.
  uint64_t Prefix() const;

  // These are valid once every range has been read.
  Fingerprint fingerprint() const;
  NumberKinds kinds() const { return kinds_; }

 private:
  size_t InSource(size_t offset) const;
  Bytes ElementsAt(size_t offset, size_t size, uint8_t* room) const;

  const Bytes source_;
  const Options options_;
  const size_t size_;
  size_t level_ = 0;                // Each level of the hash shrinks its input 128 times.
  std::vector<Fingerprint> parts_;  // Each tile has one.
  NumberKinds kinds_ = 0;
};

}  // namespace tensorkeep
