#include "format/writer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random_id.h"
#include "format/layout.h"
#include "format/ocdbt.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// The keys of an index, in order: one for each array's zarr.json and one for each chunk, under each
// of the array's names. There may be millions, so their texts lie in one string.
class IndexKeys {
 public:
  static constexpr uint32_t kDocument = UINT32_MAX;

  struct Key {
    std::string_view text;
    uint32_t array;
    uint32_t chunk;  // Which of the records, or kDocument.
  };

  IndexKeys(std::span<const NamedArray> arrays, std::span<const ChunkRecord> chunks) {
    keys_.reserve(arrays.size() + chunks.size());
    ends_.reserve(keys_.capacity());
    for (uint32_t i = 0; i < arrays.size(); ++i) Add(arrays[i], kZarrDocumentKey, i, kDocument);
    for (uint32_t i = 0; i < chunks.size(); ++i) {
      const NamedArray& array = arrays[chunks[i].array];
      const std::string coordinates = array.type->grid.Coordinates(chunks[i].chunk);
      Add(array, std::string(kZarrChunkKey) + coordinates, chunks[i].array, i);
    }
    // Only now, since the string moves as it grows.
    for (size_t i = 0, start = 0; i < keys_.size(); start = ends_[i++])
      keys_[i].text = std::string_view(texts_).substr(start, ends_[i] - start);
    std::ranges::sort(keys_, {}, &Key::text);
  }

  std::span<const Key> sorted() const { return keys_; }

 private:
  void Add(const NamedArray& named, std::string_view suffix, uint32_t array, uint32_t chunk) {
    const auto add = [&](const std::string& name) {
      ends_.push_back(texts_.append(name).append(suffix.substr(name.empty() ? 1 : 0)).size());
      keys_.push_back({.array = array, .chunk = chunk});
    };
    add(named.name);
    std::ranges::for_each(named.aliases, add);
  }

  std::string texts_;
  std::vector<size_t> ends_;
  std::vector<Key> keys_;
};

}  // namespace

CheckpointWriter::CheckpointWriter(Sink& sink, SealedDirectory& directory, uint32_t new_files,
                                   uint64_t most_bytes)
    : sink_(sink),
      directory_(directory),
      data_stem_(JoinPath(kDataDirectory, RandomId())),
      copies_file_(new_files),
      most_bytes_(most_bytes),
      writing_(new_files + 1) {
  directory_.Prepare(data_stem_);
  for (uint32_t i = 0; i <= copies_file_; ++i) data_files_.push_back({Concat(data_stem_, ".", i)});
}

std::string CheckpointWriter::PathOf(uint32_t file) const {
  const std::string& original = data_files_[file].original;
  return original.empty() ? JoinPath(directory_.path(), NameOf(file)) : original;
}

void CheckpointWriter::Write(uint32_t file, uint64_t offset, Bytes bytes, uint64_t planned_size,
                             MutableBytes buffer) {
  DataFile& data = data_files_[file];
  const uint64_t end = offset + bytes.size();
  MutexLock lock(writing_[file]);
  if (!data.file) {
    data.file =
        sink_.Create(PathOf(file), file == copies_file_ ? Caching::kCached : Caching::kDirect);
    data.file->ExpectAtMost(most_bytes_);
    data.file->UseBuffer(buffer);
  }
  if (end > data.reserved && planned_size > end) data.file->Reserve(data.reserved = planned_size);
  data.size = std::max(data.size, end);
  lock.Unlock();
  WriteAll(*data.file, offset, bytes);
}

uint64_t CheckpointWriter::Append(uint32_t file, Bytes bytes) {
  const uint64_t offset = SizeOf(file);
  Write(file, offset, bytes);
  return offset;
}

void CheckpointWriter::FinishDataFile(uint32_t file) {
  DataFile& data = data_files_[file];
  if (!data.file) return;
  directory_.Close(std::move(data.file));
  directory_.Record({data.name, data.size});
}

std::optional<uint32_t> CheckpointWriter::Link(const std::string& from, const std::string& name,
                                               uint64_t size) {
  const bool is_deferred = sink_.copies_remotely();
  if (!is_deferred && !sink_.Link(from, JoinPath(directory_.path(), name))) return std::nullopt;
  inherited_numbers_.emplace(name, data_files_.size());
  data_files_.push_back({name, nullptr, size, true, is_deferred ? from : ""});
  return data_files_.size() - 1;
}

void CheckpointWriter::SettleLink(uint32_t file, bool keep) {
  DataFile& data = data_files_[file];
  const std::string original = std::exchange(data.original, "");
  if (!keep) {
    if (original.empty()) sink_.Remove(PathOf(file), FileInfo::Kind::kOther);
    data.size = 0;
    return;
  }
  if (!original.empty() && !sink_.CopyRemotely(original, data.size, PathOf(file)))
    throw Corrupt(original, " is missing");
  directory_.Record({.name = data.name, .size = data.size, .inherited = true});
  bytes_not_written_ += data.size;
}

uint32_t CheckpointWriter::Adopt(const SealedFile& file) {
  // On a store, several processes may have inherited the same file.
  if (file.inherited) {
    const auto [known, is_new] = inherited_numbers_.try_emplace(file.name, data_files_.size());
    if (!is_new && SizeOf(known->second) > 0) return known->second;
    known->second = data_files_.size();
  }
  data_files_.push_back({file.name, nullptr, file.size, file.inherited});
  directory_.Record(file);
  bytes_not_written_ += file.size;
  return data_files_.size() - 1;
}

std::vector<SealedFile> CheckpointWriter::DataFiles() const {
  std::vector<SealedFile> files;
  files.reserve(data_files_.size());
  for (const DataFile& data : data_files_)
    files.push_back({.name = data.name, .size = data.size, .inherited = data.inherited});
  return files;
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
                                  std::span<const ChunkRecord> chunks,
                                  std::span<const ChunkFingerprint> fingerprints,
                                  uint64_t fingerprint_key) {
  const IndexKeys keys(arrays, chunks);
  std::vector<const ChunkFingerprint*> fingerprint_of(fingerprints.empty() ? 0 : chunks.size());
  for (const ChunkFingerprint& entry : fingerprints) fingerprint_of.at(entry.position) = &entry;
  std::string fingerprint_text(reinterpret_cast<const char*>(&fingerprint_key),
                               sizeof fingerprint_key);
  std::vector<uint32_t> checksums;
  const auto entry_at = [&](size_t i) -> ocdbt::Entry {
    const IndexKeys::Key& key = keys.sorted()[i];
    if (key.chunk == IndexKeys::kDocument)
      return {.key = key.text, .value = arrays[key.array].type->document};
    const ChunkPlace& place = chunks[key.chunk].place;
    if (!fingerprints.empty() && fingerprint_of[key.chunk] != nullptr) {
      ChunkFingerprint entry = *fingerprint_of[key.chunk];
      entry.position = checksums.size();
      fingerprint_text.append(reinterpret_cast<const char*>(&entry), sizeof entry);
    }
    checksums.push_back(place.checksum);
    return {.key = key.text, .location = {NameOf(place.file), place.offset, place.length}};
  };
  const std::string nodes_file = Concat(data_stem_, kIndexSuffix);
  ocdbt::EncodedStore store = ocdbt::Encode(keys.sorted().size(), entry_at, nodes_file, NowNs());
  // Ending with the count means that the file is never empty.
  checksums.push_back(static_cast<uint32_t>(checksums.size()));

  std::vector<Document> documents;
  if (!store.nodes.empty()) documents.push_back({nodes_file, std::move(store.nodes)});
  if (!fingerprints.empty())
    documents.push_back({Concat(data_stem_, kFingerprintsSuffix), std::move(fingerprint_text)});
  documents.push_back({std::string(kManifestFile), std::move(store.manifest)});
  documents.push_back(
      {std::string(kChecksumsFile),
       {reinterpret_cast<const char*>(checksums.data()), checksums.size() * sizeof(uint32_t)}});
  directory_.Write(documents);
}

}  // namespace tensorkeep
