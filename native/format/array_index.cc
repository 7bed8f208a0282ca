#include "format/array_index.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "format/layout.h"
#include "slicing/chunk_grid.h"
#include "storage/source.h"

namespace tensorkeep {
namespace {

// Where "/c" starts in a key such as "a.b/c/0/12".
size_t FindChunkKey(std::string_view key) {
  const size_t last = key.find_last_not_of("/0123456789");
  constexpr size_t kLongestCoordinates = 128;  // Above what kMaxRank and kMaxKeys allow.
  if (last == std::string_view::npos || key.size() - last > kLongestCoordinates ||
      !key.substr(0, last + 1).ends_with(kZarrChunkKey)) {
    throw Corrupt("the index has a key that belongs to no array");
  }
  return last + 1 - kZarrChunkKey.size();
}

bool IsKeyOfRootArray(std::string_view key) {
  return key == kZarrDocumentKey.substr(1) ||
         (key.starts_with('c') && key.find_first_not_of("/0123456789", 1) == key.npos);
}

uint32_t NumberWithinLimit(Numbering& numbering, std::string_view text) {
  const uint32_t number = numbering.NumberOf(text);
  if (numbering.bytes() <= kMaxTreeFileBytes) return number;
  throw Error(Code::kLimit, Concat("the arrays' metadata is past ", kMaxTreeFileBytes, " bytes"));
}

class IndexBuilder {
 public:
  IndexBuilder(Bytes checksums, std::span<const SealedFile> files)
      : checksums_(checksums), files_(files) {
    for (const SealedFile& file : files) file_numbers_.NumberOf(file.name);
    index_.chunks.reserve(std::min(checksums.size() / sizeof(uint32_t), ocdbt::kMaxKeys));
  }

  void Add(const ocdbt::Entry& entry) {
    const std::string of_root = IsKeyOfRootArray(entry.key) ? Concat("/", entry.key) : "";
    const std::string_view key = of_root.empty() ? std::string_view(entry.key) : of_root;
    if (key.ends_with(kZarrDocumentKey)) {
      if (!entry.is_inline() || entry.value.size() > kMaxZarrDocumentBytes) {
        throw Corrupt("the index has a zarr.json that is too large or stored apart");
      }
      const size_t name_length = key.size() - kZarrDocumentKey.size();
      const uint32_t array = ArrayNamed(key.substr(0, name_length));
      index_.arrays[array].type = NumberWithinLimit(index_.documents, entry.value);
      ++described_;
      return;
    }
    const size_t name_length = FindChunkKey(key);
    const ocdbt::Location& at = entry.location;
    const uint32_t file = NumberWithinLimit(file_numbers_, at.file);
    if (file >= files_.size() || at.length > kMaxEncodedChunkBytes ||
        at.length > files_[file].size || at.offset > files_[file].size - at.length) {
      throw Corrupt("the index points outside the checkpoint's data files");
    }
    const std::string_view coordinates = key.substr(name_length + kZarrChunkKey.size());
    index_.chunks.push_back({.number = NumberWithinLimit(index_.coordinates, coordinates),
                             .file = file,
                             .offset = at.offset,
                             .length = at.length,
                             .checksum = NextChecksum(),
                             .array = ArrayNamed(key.substr(0, name_length)),
                             .position = static_cast<uint32_t>(index_.chunks.size())});
  }

  ArrayIndex Finish() {
    if (described_ != index_.arrays.size()) throw Corrupt("the index has chunks with no zarr.json");
    if (NextChecksum() != index_.chunks.size() || !checksums_.empty()) {
      throw Corrupt("the index has fewer chunks than ", kChecksumsFile);
    }
    index_.GroupChunks();
    FindPadding();
    return std::move(index_);
  }

 private:
  uint32_t ArrayNamed(std::string_view name) {
    const uint32_t number = NumberWithinLimit(index_.names, name);
    if (number == index_.arrays.size()) index_.arrays.emplace_back();
    return number;
  }

  uint32_t NextChecksum() {
    if (checksums_.size() < sizeof(uint32_t)) {
      throw Corrupt("the index has more chunks than ", kChecksumsFile);
    }
    const auto checksum = Load<uint32_t>(checksums_.data());
    checksums_ = checksums_.subspan(sizeof(uint32_t));
    return checksum;
  }

  void FindPadding() {
    std::vector<StoredChunk*> chunks;
    chunks.reserve(index_.chunks.size());
    for (StoredChunk& chunk : index_.chunks) chunks.push_back(&chunk);
    // Keys come in long runs of ascending offsets, which a merge sort gains from.
    std::ranges::stable_sort(chunks, {},
                             [](const StoredChunk* c) { return std::pair(c->file, c->offset); });
    uint64_t next = 0;
    for (size_t i = chunks.size(); i-- > 0;) {
      StoredChunk& chunk = *chunks[i];
      if (i + 1 == chunks.size() || chunks[i + 1]->file != chunk.file) {
        next = files_[chunk.file].size;
      } else if (chunks[i + 1]->offset != chunk.offset) {  // Equal chunks share their place.
        next = chunks[i + 1]->offset;
      }
      const uint64_t end = chunk.offset + chunk.length;
      if (next == RoundUp(end, kDirectAlignment) && !files_[chunk.file].inherited) {
        chunk.padding = static_cast<uint32_t>(next - end);
      }
    }
  }

  Bytes checksums_;
  const std::span<const SealedFile> files_;
  Numbering file_numbers_;
  ArrayIndex index_;
  size_t described_ = 0;
};

}  // namespace

void ArrayIndex::GroupChunks() {
  if (!std::ranges::is_sorted(chunks, {}, &StoredChunk::array))
    std::ranges::stable_sort(chunks, {}, &StoredChunk::array);
  if (!chunks.empty() && chunks.back().array >= arrays.size())
    throw Corrupt("a chunk has no array");
  for (size_t i = chunks.size(); i-- > 0;) {
    arrays[chunks[i].array].first_chunk = static_cast<uint32_t>(i);
    ++arrays[chunks[i].array].chunk_count;
  }
}

void ArrayIndex::SetTypes(std::vector<ArrayType> given) {
  types = std::move(given);
  for (size_t array = 0; array < arrays.size(); ++array) {
    const size_t expected = types.at(arrays[array].type).grid.chunk_count();
    if (names.size() == 0 || arrays[array].chunk_count == expected) continue;
    throw Corrupt("the array \"", NameOf(array), "\" should have ", expected, " chunks but has ",
                  arrays[array].chunk_count);
  }
  const Numbering texts = std::exchange(coordinates, {});
  // For each type, the last coordinates that were looked up, and their chunk.
  std::vector<std::pair<uint64_t, uint64_t>> last(types.size(), {UINT64_MAX, 0});
  // For each type, the number of each tile's first chunk.
  std::vector<std::vector<uint64_t>> firsts(types.size());
  for (size_t type = 0; type < types.size(); ++type) {
    for (uint64_t next = 0; const ArrayType& tile : types[type].tiles)
      firsts[type].push_back(std::exchange(next, next + tile.grid.chunk_count()));
  }
  for (StoredChunk& chunk : chunks) {
    const uint32_t type = arrays[chunk.array].type;
    if (!firsts[type].empty()) {
      const auto first = std::ranges::upper_bound(firsts[type], chunk.number) - 1;
      chunk.tile = static_cast<uint32_t>(first - firsts[type].begin());
      chunk.number -= *first;
    }
    if (texts.size() > 0) {
      if (last[type].first != chunk.number)
        last[type] = {chunk.number,
                      types[type].grid.ChunkAt(texts[chunk.number]).value_or(SIZE_MAX)};
      chunk.number = last[type].second;
    }
    if (chunk.number >= TypeOf(chunk).grid.chunk_count())
      throw Corrupt("the array \"", NameOf(chunk.array), "\" has a chunk that does not fit it");
  }
}

void ArrayIndex::SetFingerprints(std::string_view text) {
  if (text.size() % sizeof(ChunkFingerprint) != sizeof fingerprint_key)
    throw Corrupt("the file of fingerprints ends within an entry");
  const Bytes bytes = AsBytes(text);
  fingerprint_key = Load<uint64_t>(bytes.data());
  fingerprints.clear();
  for (size_t at = sizeof fingerprint_key; at < bytes.size(); at += sizeof(ChunkFingerprint))
    fingerprints.push_back(Load<ChunkFingerprint>(&bytes[at]));
  std::ranges::sort(fingerprints, {}, &ChunkFingerprint::position);
}

const ChunkFingerprint* ArrayIndex::FingerprintOf(const StoredChunk& chunk) const {
  const auto found = std::ranges::lower_bound(fingerprints, uint64_t{chunk.position}, {},
                                              &ChunkFingerprint::position);
  return found != fingerprints.end() && found->position == chunk.position ? &*found : nullptr;
}

ArrayIndex DecodeArrayIndex(Bytes manifest, const ocdbt::ReadNode& read_node, Bytes checksums,
                            std::span<const SealedFile> data_files) {
  IndexBuilder builder(checksums, data_files);
  ocdbt::ForEachEntry(manifest, read_node, [&](const ocdbt::Entry& entry) { builder.Add(entry); });
  return builder.Finish();
}

}  // namespace tensorkeep
