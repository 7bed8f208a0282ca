#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "codec/chunk_scan.h"
#include "format/writer.h"
#include "system/pages.h"

namespace tensorkeep {

// Chunks with equal keys can be stored as the same bytes.
struct ChunkKey {
  Fingerprint fingerprint;
  uint64_t prefix;  // ChunkScan::Prefix, which holds the size too.
  size_t codec;

  // The key of a chunk that has been read whole.
  static ChunkKey Of(const ChunkScan& chunk, const ChunkCodec& codec) {
    return Of({chunk.fingerprint(), chunk.Prefix()}, codec);
  }

  static ChunkKey Of(const ChunkFingerprint& stored, const ChunkCodec& codec) {
    const bool is_raw = codec.compression == ChunkCodec::Compression::kNone;
    return {stored.fingerprint, stored.prefix, is_raw ? 0 : codec.width};
  }

  bool operator==(const ChunkKey&) const = default;

  struct Hash {
    size_t operator()(const ChunkKey& key) const { return key.fingerprint[0] >> 16; }
  };
};

// What this process knows of a checkpoint that it wrote, so that the next need not write it again.
struct DedupIndex {
  struct File {
    std::string name;
    FileInfo info;       // As it was committed.
    bool lasts = false;  // Whether the checkpoint that first had it is not going to be pruned.
  };

  uint64_t step = 0;
  std::string directory;
  std::vector<size_t> arrays;  // The hashes of their names, in order.
  std::string base;  // The base that it was compared with, which the next need not read again.
  std::vector<File> files;
  std::unordered_map<ChunkKey, ChunkPlace, ChunkKey::Hash> chunks;
  std::unordered_set<uint64_t> prefixes;  // The prefixes of those chunks.
};

// Reads stored chunks from the disk itself, not from its cache, and checks them.
class ChunkFetcher {
 public:
  // `read_ahead` is for a caller that takes most chunks of a file, in order.
  explicit ChunkFetcher(Source& source, size_t read_ahead = 0);

  // Calls `visit` with 0 to count - 1 on several threads. Each has a fetcher of its own, and takes
  // neighbouring numbers in order.
  static void InRuns(Source& source, size_t count,
                     const std::function<void(size_t, ChunkFetcher&)>& visit);

  // Valid until the next call. Empty if there is no such file; throws kCorrupt or kIo.
  Bytes Fetch(const std::string& path, const ChunkPlace& place);

 private:
  Source& source_;
  const size_t read_ahead_;
  Pages buffer_;
  uint64_t held_offset_ = 0;  // The part of the file that is in the buffer.
  size_t held_size_ = 0;
  std::string path_;
  std::unique_ptr<File> file_;
};

}  // namespace tensorkeep
