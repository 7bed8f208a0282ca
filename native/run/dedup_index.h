#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "codec/fingerprint.h"
#include "format/writer.h"
#include "system/pages.h"

namespace tensorkeep {

// Chunks with equal keys can be stored as the same bytes.
struct ChunkKey {
  Fingerprint fingerprint;
  size_t size;
  size_t codec;

  bool operator==(const ChunkKey&) const = default;

  struct Hash {
    size_t operator()(const ChunkKey& key) const { return key.fingerprint[0] >> 16; }
  };
};

// What this process knows of a checkpoint that it wrote, so that the next need not write it again.
struct DedupIndex {
  struct File {
    std::string name;
    FileInfo info;           // As it was committed.
    bool inherited = false;  // Whether an earlier save wrote it.
  };

  std::string directory;
  std::vector<File> files;
  std::unordered_map<ChunkKey, ChunkPlace, ChunkKey::Hash> chunks;
};

// Reads stored chunks from the disk itself, not from its cache, and checks them.
class ChunkFetcher {
 public:
  explicit ChunkFetcher(Source& source);

  // Valid until the next call. Empty if there is no such file; throws kCorrupt or kIo.
  Bytes Fetch(const std::string& path, const ChunkPlace& place);

 private:
  Source& source_;
  Pages buffer_;
  std::string path_;
  std::unique_ptr<File> file_;
};

}  // namespace tensorkeep
