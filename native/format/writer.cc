#include "format/writer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random_id.h"
#include "format/layout.h"
#include "ocdbt/ocdbt.h"
#include "storage/files.h"

namespace tensorkeep {

CheckpointWriter::CheckpointWriter(Sink& sink, SealedDirectory& directory, uint32_t new_files)
    : sink_(sink),
      directory_(directory),
      data_stem_(JoinPath(kDataDirectory, RandomId())),
      copies_file_(new_files) {
  directory_.Prepare(data_stem_);
  for (uint32_t i = 0; i <= copies_file_; ++i) data_files_.push_back({Concat(data_stem_, ".", i)});
}

std::string CheckpointWriter::PathOf(uint32_t file) const {
  return JoinPath(directory_.path(), NameOf(file));
}

uint64_t CheckpointWriter::Append(uint32_t file, Bytes bytes, MutableBytes buffer) {
  DataFile& data = data_files_[file];
  if (!data.file) {
    data.file =
        sink_.Create(PathOf(file), file == copies_file_ ? Caching::kCached : Caching::kDirect);
    data.file->UseBuffer(buffer);
  }
  WriteAll(*data.file, data.size, bytes);
  return std::exchange(data.size, data.size + bytes.size());
}

void CheckpointWriter::FinishDataFile(uint32_t file) {
  DataFile& data = data_files_[file];
  if (!data.file) return;
  data.file->SyncAndClose();
  directory_.Record({data.name, data.size});
}

std::optional<uint32_t> CheckpointWriter::Link(const std::string& from, const std::string& name,
                                               uint64_t size) {
  if (!sink_.Link(from, JoinPath(directory_.path(), name))) return std::nullopt;
  data_files_.push_back({name, nullptr, size});
  return data_files_.size() - 1;
}

void CheckpointWriter::SettleLink(uint32_t file, bool keep) {
  if (!keep) return sink_.Remove(PathOf(file), FileInfo::Kind::kOther);
  directory_.Record({.name = NameOf(file), .size = SizeOf(file), .inherited = true});
  bytes_not_written_ += SizeOf(file);
}

uint32_t CheckpointWriter::Adopt(const std::string& name, uint64_t size) {
  data_files_.push_back({name, nullptr, size});
  directory_.Record({name, size});
  bytes_not_written_ += size;
  return data_files_.size() - 1;
}

void CheckpointWriter::RemoveDataFiles() noexcept {
  for (uint32_t file = 0; file <= copies_file_; ++file) {
    data_files_[file].file.reset();
    try {
      if (SizeOf(file) > 0) sink_.Remove(PathOf(file), FileInfo::Kind::kOther);
    } catch (const std::exception&) {
      continue;  // It goes with the directory, when that is swept.
    }
  }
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
  const auto add = [&](const NamedArray& array, const ChunkRecord* chunk) {
    const std::string rest =
        chunk == nullptr ? std::string(kZarrDocumentKey)
                         : Concat(kZarrChunkKey, array.type->grid.Coordinates(chunk->chunk));
    keys.push_back({array.name + rest, &array, chunk});
    for (const std::string& alias : array.aliases) keys.push_back({alias + rest, &array, chunk});
  };
  for (const NamedArray& array : arrays) add(array, nullptr);
  for (const ChunkRecord& chunk : chunks) add(arrays[chunk.array], &chunk);
  std::ranges::stable_sort(keys, {}, &Key::text);

  std::vector<ocdbt::Entry> entries;
  entries.reserve(keys.size());
  std::vector<uint32_t> checksums;
  for (const auto& [text, array, chunk] : keys) {
    if (chunk == nullptr) {
      entries.push_back({.key = text, .value = array->type->document});
    } else {
      const ocdbt::Location location{NameOf(chunk->place.file), chunk->place.offset,
                                     chunk->place.length};
      entries.push_back({.key = text, .location = location});
      checksums.push_back(chunk->place.checksum);
    }
  }
  // Ending with the count means that the file is never empty.
  checksums.push_back(static_cast<uint32_t>(checksums.size()));

  const std::string nodes_file = Concat(data_stem_, kIndexSuffix);
  const ocdbt::EncodedStore store = ocdbt::Encode(entries, nodes_file, NowNs());
  if (!store.nodes.empty()) directory_.Write(nodes_file, store.nodes);
  directory_.Write(kManifestFile, store.manifest);
  directory_.Write(kChecksumsFile, {reinterpret_cast<const char*>(checksums.data()),
                                    checksums.size() * sizeof(uint32_t)});
}

}  // namespace tensorkeep
