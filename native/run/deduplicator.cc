#include "run/deduplicator.h"

#include <algorithm>
#include <tuple>

#include "format/layout.h"
#include "run/checked_file.h"
#include "storage/files.h"
#include "storage/object_store.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

// Each costs every later save a link, and every reader a descriptor.
constexpr size_t kMaxLinkedFiles = 64;

// A file is linked if at least this part of it is in use. Once its own checkpoint is pruned, the
// rest is dead space; if that lasts, the rest burdens only those who copy this one.
constexpr uint64_t kLeastUsedPart = 2;
constexpr uint64_t kLeastUsedPartOfLasting = 32;

size_t HashOfName(std::string_view name) { return std::hash<std::string_view>()(name); }

Bytes FetchOrThrow(ChunkFetcher& fetcher, const std::string& path, const ChunkPlace& place) {
  const Bytes chunk = fetcher.Fetch(path, place);
  if (chunk.empty()) throw Corrupt(path, " is missing");
  return chunk;
}

}  // namespace

std::optional<uint32_t> Deduplicator::Link(const std::string& path, const std::string& name,
                                           bool lasts, CheckpointWriter& writer,
                                           std::optional<uint64_t> size) {
  if (const auto known = linked_.find(name); known != linked_.end()) {
    known->second.lasts |= lasts;
    return known->second.number;
  }
  if (run_ != nullptr && run_->IsCorrupt(name)) return std::nullopt;
  // A hard link to a symbolic link would leave this checkpoint depending on the other.
  const std::string real = source_.RealPath(path);
  const std::optional<uint32_t> number =
      real.empty() ? std::nullopt : writer.Link(real, name, size ? *size : source_.Stat(real).size);
  if (number) linked_.emplace(name, LinkedFile{*number, lasts});
  return number;
}

const std::vector<size_t>& Deduplicator::NameHashes() {
  if (!name_hashes_.empty()) return name_hashes_;
  for (const NamedArray& array : arrays_) {
    name_hashes_.push_back(HashOfName(array.name));
    for (const std::string& alias : array.aliases) name_hashes_.push_back(HashOfName(alias));
  }
  std::ranges::sort(name_hashes_);
  return name_hashes_;
}

// The files of a checkpoint that may hold an array which this save lacks. A base's arrays may have
// other names here, so there an array is lacked only if too few new names have its type.
std::set<uint32_t> Deduplicator::FilesWithLackedArrays(const OpenCheckpoint& checkpoint,
                                                       Origin origin) {
  const ArrayIndex& index = checkpoint.index;
  const auto is_named = [&](size_t array) {
    return std::ranges::binary_search(NameHashes(), HashOfName(index.NameOf(array)));
  };
  const auto document_of = [&](size_t array) { return index.documents[index.arrays[array].type]; };
  std::unordered_map<std::string_view, int64_t> lacked;  // By type.
  for (size_t array = 0; array < index.arrays.size(); ++array) {
    if (!is_named(array)) ++lacked[document_of(array)];
  }
  for (const NamedArray& array : origin == Origin::kBase ? arrays_ : arrays_.first(0)) {
    if (!index.names.Find(array.name))
      lacked[array.type->document] -= static_cast<int64_t>(1 + array.aliases.size());
  }
  std::set<uint32_t> files;
  if (std::ranges::none_of(lacked, [](const auto& type) { return type.second > 0; })) return files;
  std::map<uint32_t, std::map<uint64_t, uint64_t>> lengths;  // By file and offset.
  for (const StoredChunk& chunk : index.chunks) {
    lengths[chunk.file][chunk.offset] = chunk.length + chunk.padding;
    if (!is_named(chunk.array) && lacked[document_of(chunk.array)] > 0) files.insert(chunk.file);
  }
  // The bytes that the index does not account for are earlier values of its arrays.
  for (const auto& [file, chunks] : lengths) {
    uint64_t used = 0;
    for (const auto& [offset, length] : chunks) used += length;
    const std::string path =
        JoinPath(checkpoint.files->directory(), checkpoint.files->NameOf(file));
    if (used < source_.Stat(source_.RealPath(path)).size) files.insert(file);
  }
  return files;
}

bool Deduplicator::InheritStored(const OpenCheckpoint& checkpoint, Origin origin,
                                 CheckpointWriter& writer, const IsOwn& is_own) {
  const bool lasts = origin == Origin::kBase || steps_last_;
  std::unordered_map<std::string_view, const ArrayType*> types;
  for (const NamedArray& array : arrays_) types.emplace(array.type->document, &*array.type);
  std::map<uint32_t, std::optional<uint32_t>> numbers;
  const ArrayIndex& index = checkpoint.index;
  const bool uses_stored = origin == Origin::kStep && index.fingerprint_key == key_.id &&
                           run_->repository().sink().copies_remotely();
  for (size_t array = 0; array < index.arrays.size(); ++array) {
    const auto type = types.find(index.documents[index.arrays[array].type]);
    if (type == types.end() || type->second->grid.chunk_bytes() < kMinBytes) continue;
    for (const StoredChunk& chunk : index.ChunksOf(array)) {
      if (is_own && !is_own(index.NameOf(array), index.coordinates[chunk.number])) continue;
      const auto [number, is_new] = numbers.try_emplace(chunk.file);
      if (is_new) {
        const std::string name = checkpoint.files->NameOf(chunk.file);
        if (ParentOf(name) == kDataDirectory &&
            std::ranges::find(checkpoint.damage, name, &Damage::file) == checkpoint.damage.end()) {
          number->second = Link(JoinPath(checkpoint.files->directory(), name), name, lasts, writer);
        }
      }
      if (!number->second || chunk.length > kMaxEncodedChunkBytes) continue;
      if (!std::ranges::binary_search(NameHashes(), HashOfName(index.NameOf(array))))
        unnamed_chunks_.emplace(*number->second, chunk.offset);
      const ChunkPlace place{*number->second, chunk.offset, static_cast<uint32_t>(chunk.length),
                             chunk.checksum.value_or(0)};
      if (const ChunkFingerprint* const stored =
              uses_stored ? index.FingerprintOf(chunk) : nullptr) {
        AddStored(ChunkKey::Of(*stored, type->second->codec), place);
      } else {
        unread_.emplace_back(place, type->second);
      }
    }
  }
  for (const uint32_t file : FilesWithLackedArrays(checkpoint, origin)) {
    const auto linked = numbers.find(file);
    const std::optional<uint32_t> number = linked == numbers.end() ? std::nullopt : linked->second;
    const MutexLock lock(mutex_);
    if (number) to_unlink_.insert(*number);
  }
  const auto place_of = [](const auto& chunk) { return chunk.first; };
  std::ranges::sort(unread_, {}, place_of);
  // Clang 14 cannot compile libstdc++'s ranges::unique.
  const auto is_same = [&](const auto& a, const auto& b) { return place_of(a) == place_of(b); };
  unread_.erase(std::unique(unread_.begin(), unread_.end(), is_same), unread_.end());
  return numbers.empty() ||
         std::ranges::any_of(numbers, [](const auto& file) { return file.second.has_value(); });
}

// Null unless the index serves in place of reading `source` back.
std::shared_ptr<const DedupIndex> Deduplicator::UsableIndex(Run& run, const BankedStep& source,
                                                            const std::string& item) {
  std::shared_ptr<const DedupIndex> index = run.DedupIndexOf(source.bank, item);
  if (!index || source.path.empty()) return nullptr;
  // An index of an earlier step is that of an item which the later steps lack. A store copies the
  // files only as the save ends, when that step may have been pruned.
  const uint64_t step = StepNumberOf(source.path);
  const bool is_there =
      index->step == step || (index->step < step && !run.repository().sink().copies_remotely());
  return is_there && std::ranges::includes(NameHashes(), index->arrays) ? index : nullptr;
}

bool Deduplicator::ReadsBack(Run& run, const BankedStep& source, const std::string& item) {
  return !source.path.empty() && !UsableIndex(run, source, item);
}

void Deduplicator::InheritFromRun(Run& run, const BankedStep& source, const std::string& item,
                                  CheckpointWriter& writer, const IsOwn& is_own) {
  run_ = &run;
  // A store's copy takes room for its unused chunks too.
  steps_last_ = run.options().keeps_all && !run.repository().sink().copies_remotely();
  other_bank_ = run.DedupIndexOf(1 - source.bank, item);
  previous_ = UsableIndex(run, source, item);
  if (previous_) {
    std::vector<FileInfo> found(previous_->files.size());
    ParallelFor(found.size(), MinParallelCalls(previous_->directory), [&](size_t i) {
      found[i] = source_.Stat(JoinPath(previous_->directory, previous_->files[i].name));
    });
    for (const DedupIndex::File& file : previous_->files) {
      const std::string path = JoinPath(previous_->directory, file.name);
      const FileInfo& now = found[linked_as_.size()];
      const bool untouched = file.info.exists() && now.id == file.info.id &&
                             now.size == file.info.size && now.modified_ns == file.info.modified_ns;
      linked_as_.push_back(untouched
                               ? Link(path, file.name, steps_last_ || file.lasts, writer, now.size)
                               : std::nullopt);
    }
    return;
  }
  const std::string& step = source.path;
  if (step.empty()) return;
  try {
    InheritStored(ReadCheckpoint(source_, JoinNonEmpty(step, item)), Origin::kStep, writer, is_own);
  } catch (const Error&) {
    return;  // The step has no such item, or is gone or damaged, so everything is written.
  }
}

void Deduplicator::InheritFromBase(const std::string& base, CheckpointWriter& writer) {
  const auto is_linked_again = [](const std::optional<uint32_t>& file) { return file.has_value(); };
  if (previous_ && previous_->base == base && std::ranges::all_of(linked_as_, is_linked_again)) {
    base_ = base;
    return;
  }
  const OpenCheckpoint top = ReadCheckpoint(source_, base);
  if (top.kind != OpenCheckpoint::Kind::kOwn) {
    throw Error(Code::kUnsupported,
                "it is not a checkpoint or a step that tensorkeep wrote; convert() it to one");
  }
  bool is_linked = InheritStored(top, Origin::kBase, writer);
  for (const std::string& name :
       top.tree.empty() ? source_.List(base) : std::vector<std::string>()) {
    const std::string item = JoinPath(base, name);
    if (source_.Stat(JoinPath(item, kTreeFile)).exists())
      is_linked &= InheritStored(ReadCheckpoint(source_, item), Origin::kBase, writer);
  }
  if (!is_linked)
    throw Error(
        Code::kIo,
        "its files are damaged, or cannot be hard-linked since they are on another file system");
  base_ = base;
}

void Deduplicator::FingerprintStored(size_t part, size_t parts, const CheckpointWriter& writer) {
  ChunkFetcher fetcher(source_, kMiB);
  std::vector<uint8_t> elements;
  for (size_t i = unread_.size() * part / parts; i < unread_.size() * (part + 1) / parts; ++i) {
    const auto& [place, type] = unread_[i];
    elements.resize(type->grid.chunk_bytes());
    try {
      type->codec.Decode(fetcher.Fetch(writer.PathOf(place.file), place), place.checksum, elements);
    } catch (const Error& error) {
      if (run_ != nullptr && error.code() == Code::kCorrupt) NoteDamage(writer.NameOf(place.file));
      continue;
    }
    ChunkScan scan(elements, {.key = &key_});
    scan.Skim();
    AddStored(ChunkKey::Of(scan, type->codec), place);
  }
}

void Deduplicator::AddStored(const ChunkKey& key, const ChunkPlace& place) {
  const MutexLock lock(mutex_);
  prefixes_.insert(key.prefix);
  // Of equal chunks, always the same one, so that no more files stay linked than need to.
  ChunkPlace& known = stored_.try_emplace(key, place).first->second;
  known = std::min(known, place);
}

bool Deduplicator::MayKnow(uint64_t prefix) {
  const MutexLock lock(mutex_);
  return !prefixes_.insert(prefix).second || (previous_ && previous_->prefixes.contains(prefix));
}

std::optional<ChunkPlace> Deduplicator::InheritedPlace(const ChunkKey& key) const {
  if (const auto stored = stored_.find(key); stored != stored_.end()) return stored->second;
  if (!previous_) return std::nullopt;
  const auto found = previous_->chunks.find(key);
  if (found == previous_->chunks.end()) return std::nullopt;
  const std::optional<uint32_t> file = linked_as_[found->second.file];
  if (!file) return std::nullopt;
  ChunkPlace place = found->second;
  place.file = *file;
  return place;
}

bool Deduplicator::Knows(const ChunkKey& key) {
  const MutexLock lock(mutex_);
  return first_record_.contains(key) || InheritedPlace(key);
}

bool Deduplicator::Reuse(size_t record, const ChunkKey& key, std::vector<ChunkPlace>& to_check) {
  const MutexLock lock(mutex_);
  const auto [first, is_new] = first_record_.try_emplace(key, record);
  if (!is_new) {
    twins_.emplace_back(record, &first->first);
    return true;
  }
  const std::optional<ChunkPlace> place = InheritedPlace(key);
  if (!place) return false;
  inherited_[place->file].push_back({*place, record, key});
  // A chunk that was read back has been checked. A store checks its own objects.
  if (!stored_.contains(key) && !run_->repository().sink().copies_remotely())
    to_check.push_back(*place);
  return true;
}

void Deduplicator::Check(std::span<const ChunkPlace> places, const CheckpointWriter& writer,
                         MutableBytes buffer) {
  std::map<uint32_t, CheckedFile::Ranges> by_file;
  for (const ChunkPlace& place : places)
    CheckedFile::AddChunk(by_file[place.file], place.offset, place.length, place.checksum);
  for (const auto& [number, ranges] : by_file) {
    try {
      const std::string path = writer.PathOf(number);
      const std::unique_ptr<File> file = source_.Open(path, Caching::kDirect);
      if (!file) throw Corrupt(path, " is missing");
      CheckedFile(*file, ranges, path).CheckAll(buffer);
    } catch (const Error&) {
      run_->MarkCorrupt(writer.NameOf(number));
      const MutexLock lock(mutex_);
      to_unlink_.insert(number);
    }
  }
}

void Deduplicator::Settle(std::span<ChunkRecord> records, CheckpointWriter& writer) {
  const MutexLock lock(mutex_);
  SettleInherited(records, writer);
  for (const auto& [twin, key] : twins_)
    records[twin].place = records[first_record_.at(*key)].place;
}

void Deduplicator::SettleInherited(std::span<ChunkRecord> records, CheckpointWriter& writer) {
  for (const auto& [file, chunks] : inherited_) {
    for (const InheritedChunk& chunk : chunks) unnamed_chunks_.erase({file, chunk.place.offset});
  }
  for (const auto& [file, offset] : unnamed_chunks_) to_unlink_.insert(file);
  std::vector<std::tuple<uint64_t, uint32_t, bool>> by_use;
  for (const auto& [name, file] : linked_) {
    uint64_t used = 0;
    for (const InheritedChunk& chunk : inherited_[file.number]) used += chunk.place.length;
    by_use.emplace_back(used, file.number, file.lasts);
  }
  std::ranges::sort(by_use, std::greater());

  std::vector<std::pair<uint32_t, bool>> fates;
  std::vector<const InheritedChunk*> to_copy;
  size_t kept = 0;
  for (const auto& [used, file, lasts] : by_use) {
    const uint64_t part = lasts ? kLeastUsedPartOfLasting : kLeastUsedPart;
    const bool keep = used > 0 && !to_unlink_.contains(file) &&
                      part * used >= writer.SizeOf(file) && kept++ < kMaxLinkedFiles;
    fates.emplace_back(file, keep);
    std::ranges::sort(inherited_[file], {}, &InheritedChunk::place);
    for (const InheritedChunk& chunk : inherited_[file]) {
      records[chunk.record].place = chunk.place;
      if (!keep) to_copy.push_back(&chunk);
    }
  }
  CopyChunks(to_copy, records, writer);
  SeveralAtOnce(fates.size(), [&](size_t i) {
    const auto [file, keep] = fates[i];
    try {
      writer.SettleLink(file, keep);
    } catch (const Error& error) {
      if (error.code() != Code::kCorrupt) throw;
      ThrowUnreadable(error, writer.NameOf(file));
    }
  });
}

// Reads go side by side, since each waits for the disk. Appending only fills a cache.
void Deduplicator::CopyChunks(std::span<const InheritedChunk* const> chunks,
                              std::span<ChunkRecord> records, CheckpointWriter& writer) {
  Mutex appending;
  ChunkFetcher::InRuns(source_, chunks.size(), [&](size_t i, ChunkFetcher& fetcher) {
    const Bytes chunk = FetchSound(*chunks[i], writer, fetcher);
    const MutexLock lock(appending);
    records[chunks[i]->record].place = {
        writer.copies_file(), writer.Append(writer.copies_file(), chunk),
        static_cast<uint32_t>(chunk.size()), ChunkCodec::Checksum(chunk)};
  });
}

Bytes Deduplicator::FetchSound(const InheritedChunk& chunk, const CheckpointWriter& writer,
                               ChunkFetcher& fetcher) {
  const std::string& file = writer.NameOf(chunk.place.file);
  try {
    return FetchOrThrow(fetcher, writer.PathOf(chunk.place.file), chunk.place);
  } catch (const Error& error) {
    if (!other_bank_ || !other_bank_->chunks.contains(chunk.key)) ThrowUnreadable(error, file);
    NoteDamage(file);
  }
  const ChunkPlace& place = other_bank_->chunks.at(chunk.key);
  const std::string& other_file = other_bank_->files[place.file].name;
  try {
    return FetchOrThrow(fetcher, JoinPath(other_bank_->directory, other_file), place);
  } catch (const Error& error) {
    ThrowUnreadable(error, other_file);
  }
}

void Deduplicator::NoteDamage(const std::string& file) {
  run_->MarkCorrupt(file);
  const MutexLock lock(damage_mutex_);
  damage_ = Corrupt("The file ", file, " of an earlier step or of the base is damaged");
}

std::vector<ChunkFingerprint> Deduplicator::Fingerprints() {
  const MutexLock lock(mutex_);
  std::vector<ChunkFingerprint> all;
  for (const auto& [key, record] : first_record_)
    all.push_back({key.fingerprint, key.prefix, record});
  for (const auto& [record, key] : twins_) all.push_back({key->fingerprint, key->prefix, record});
  return all;
}

std::optional<Error> Deduplicator::damage() {
  const MutexLock lock(damage_mutex_);
  return damage_;
}

void Deduplicator::ThrowUnreadable(const Error& error, const std::string& file) {
  if (run_ != nullptr) run_->MarkCorrupt(file);
  throw error.In("data from an earlier step cannot be read, and the next save writes it anew");
}

std::shared_ptr<const DedupIndex> Deduplicator::BuildIndex(std::span<const ChunkRecord> records,
                                                           const CheckpointWriter& writer,
                                                           const std::string& step,
                                                           std::string directory) {
  const MutexLock lock(mutex_);
  auto index = std::make_shared<DedupIndex>();
  index->step = StepNumberOf(step);
  index->directory = std::move(directory);
  index->arrays = NameHashes();
  index->base = base_;
  std::map<uint32_t, uint32_t> numbers;
  std::vector<std::string> paths;
  for (const auto& [key, record] : first_record_) {
    ChunkPlace place = records[record].place;
    const auto [number, is_new] = numbers.try_emplace(place.file, index->files.size());
    if (is_new) {
      const auto linked = linked_.find(writer.NameOf(place.file));
      paths.push_back(writer.PathOf(place.file));
      index->files.push_back(
          {writer.NameOf(place.file), FileInfo(), linked != linked_.end() && linked->second.lasts});
    }
    place.file = number->second;
    index->chunks.emplace(key, place);
    index->prefixes.insert(key.prefix);
  }
  ParallelFor(paths.size(), MinParallelCalls(step),
              [&](size_t i) { index->files[i].info = source_.Stat(paths[i]); });
  return index;
}

}  // namespace tensorkeep
