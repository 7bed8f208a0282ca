#include "checkpoint/writer.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/random_id.h"
#include "checkpoint/layout.h"
#include "codec/crc32c.h"
#include "ocdbt/ocdbt.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

uint64_t NowNs() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::nanoseconds(now).count());
}

}  // namespace

CheckpointWriter::CheckpointWriter(Storage& storage, std::string directory, size_t data_files)
    : storage_(storage),
      directory_(std::move(directory)),
      data_stem_(JoinPath(kDataDirectory, RandomId())) {
  storage_.MakeDirectory(JoinPath(directory_, kDataDirectory), 0777);
  for (size_t i = 0; i < data_files; ++i) data_files_.push_back({Concat(data_stem_, ".", i)});
}

uint64_t CheckpointWriter::Append(size_t file, Bytes bytes) {
  DataFile& data = data_files_[file];
  if (!data.file) data.file = storage_.Create(JoinPath(directory_, data.name), Caching::kDirect);
  WriteAll(*data.file, data.size, bytes);
  return std::exchange(data.size, data.size + bytes.size());
}

void CheckpointWriter::FinishDataFile(size_t file) {
  DataFile& data = data_files_[file];
  if (!data.file) return;
  data.file->SyncAndClose();
  Record({data.name, data.size, std::nullopt});
}

void CheckpointWriter::WriteDocument(const Document& document) {
  if (!document.timestamp_at) {
    WriteSealed(document.name, document.text);
    return;
  }
  constexpr size_t kDigits = 19;
  std::string now = Concat(NowNs());
  now.resize(kDigits, ' ');
  WriteSealed(document.name,
              std::string(document.text).replace(*document.timestamp_at, kDigits, now));
}

void CheckpointWriter::WriteIndex(std::span<const NamedArray> arrays,
                                  std::span<const ChunkRecord> chunks) {
  struct Key {
    std::string text;
    const NamedArray* array;
    const ChunkRecord* chunk;  // Null for the array's zarr.json.
  };
  std::vector<Key> keys;
  keys.reserve(arrays.size() + chunks.size());
  for (const NamedArray& array : arrays) {
    keys.push_back({Concat(array.name, kZarrDocumentKey), &array, nullptr});
  }
  for (const ChunkRecord& chunk : chunks) {
    const NamedArray& array = arrays[chunk.array];
    const std::string coordinates = array.type->grid.Coordinates(chunk.chunk);
    keys.push_back({Concat(array.name, kZarrChunkKey, coordinates), &array, &chunk});
  }
  std::ranges::stable_sort(keys, {}, &Key::text);

  std::vector<ocdbt::Entry> entries;
  entries.reserve(keys.size());
  std::vector<uint32_t> checksums;
  for (const auto& [text, array, chunk] : keys) {
    if (chunk == nullptr) {
      entries.push_back({.key = text, .value = array->type->document});
    } else {
      const ocdbt::Location location{data_files_[chunk->file].name, chunk->offset, chunk->length};
      entries.push_back({.key = text, .location = location});
      checksums.push_back(chunk->checksum);
    }
  }
  // Ending with the count means that the file is never empty.
  checksums.push_back(static_cast<uint32_t>(checksums.size()));

  const std::string nodes_file = Concat(data_stem_, kIndexSuffix);
  const ocdbt::EncodedStore store = ocdbt::Encode(entries, nodes_file, NowNs());
  if (!store.nodes.empty()) WriteSealed(nodes_file, store.nodes);
  WriteSealed(kManifestFile, store.manifest);
  WriteSealed(kChecksumsFile, {reinterpret_cast<const char*>(checksums.data()),
                               checksums.size() * sizeof(uint32_t)});
}

uint64_t CheckpointWriter::Seal() {
  std::ranges::sort(sealed_, {}, &SealedFile::name);
  const std::string seal = EncodeSeal(sealed_);
  WriteDurably(storage_, JoinPath(directory_, kSealFile), AsBytes(seal));
  storage_.SyncDirectory(JoinPath(directory_, kDataDirectory));
  storage_.SyncDirectory(directory_);
  uint64_t total = seal.size();
  for (const SealedFile& file : sealed_) total += file.size;
  return total;
}

void CheckpointWriter::WriteSealed(std::string_view name, std::string_view contents) {
  if (contents.size() > (name == kTreeFile ? kMaxTreeFileBytes : kMaxMetadataFileBytes)) {
    throw Error(Code::kLimit, Concat(name, " would be too large to read back"));
  }
  WriteDurably(storage_, JoinPath(directory_, name), AsBytes(contents));
  Record({std::string(name), contents.size(), Crc32c(AsBytes(contents))});
}

void CheckpointWriter::Record(SealedFile file) {
  const std::lock_guard lock(mutex_);
  sealed_.push_back(std::move(file));
}

}  // namespace tensorkeep
