#include "run/deduplicator.h"

#include <algorithm>

#include "storage/files.h"

namespace tensorkeep {
namespace {

// Each costs every later save a link, and every reader a descriptor.
constexpr size_t kMaxLinkedFiles = 64;

}  // namespace

void Deduplicator::Inherit(Run& run, const std::string& item, CheckpointWriter& writer) {
  run_ = &run;
  previous_ = run.DedupIndexOf(item);
  if (!previous_) return;
  for (const DedupIndex::File& file : previous_->files) {
    const std::string path = JoinPath(previous_->directory, file.name);
    const FileInfo now = source_.Stat(path);
    const bool untouched = file.info.exists() && now.id == file.info.id &&
                           now.size == file.info.size && now.modified_ns == file.info.modified_ns;
    linked_as_.push_back(untouched && !run.IsCorrupt(file.name)
                             ? writer.Link(path, file.name, now.size)
                             : std::nullopt);
  }
}

bool Deduplicator::Reuse(size_t record, const ChunkKey& key) {
  const MutexLock lock(mutex_);
  const auto [first, is_new] = first_record_.try_emplace(key, record);
  if (!is_new) {
    twins_.emplace_back(record, first->second);
    return true;
  }
  if (!previous_) return false;
  const auto found = previous_->chunks.find(key);
  if (found == previous_->chunks.end()) return false;
  const std::optional<uint32_t> file = linked_as_[found->second.file];
  if (!file) return false;
  ChunkPlace place = found->second;
  place.file = *file;
  inherited_[*file].emplace_back(place, record);
  return true;
}

void Deduplicator::Settle(std::span<ChunkRecord> records, CheckpointWriter& writer) {
  const MutexLock lock(mutex_);
  SettleInherited(records, writer);
  for (const auto& [twin, first] : twins_) records[twin].place = records[first].place;
}

void Deduplicator::SettleInherited(std::span<ChunkRecord> records, CheckpointWriter& writer) {
  std::vector<std::pair<uint64_t, uint32_t>> by_use;
  for (const std::optional<uint32_t> file : linked_as_) {
    if (!file) continue;
    by_use.emplace_back(0, *file);
    for (const auto& [place, record] : inherited_[*file]) by_use.back().first += place.length;
  }
  std::ranges::sort(by_use, std::greater());

  ChunkFetcher fetcher(source_);
  size_t kept = 0;
  for (const auto& [used, file] : by_use) {
    const bool keep = 2 * used >= writer.SizeOf(file) && kept++ < kMaxLinkedFiles;
    std::ranges::sort(inherited_[file]);
    for (const auto& [place, record] : inherited_[file]) {
      records[record].place = place;
      if (keep) continue;
      Bytes chunk;
      try {
        chunk = fetcher.Fetch(writer.PathOf(file), place);
        if (chunk.empty()) throw Corrupt(writer.PathOf(file), " is missing");
      } catch (const Error& error) {
        run_->MarkCorrupt(writer.NameOf(file));
        throw error.In(
            "data from an earlier step cannot be read, and the next save writes it anew");
      }
      records[record].place.file = writer.copies_file();
      records[record].place.offset = writer.Append(writer.copies_file(), chunk);
    }
    writer.SettleLink(file, keep);
  }
  writer.FinishDataFile(writer.copies_file());
}

std::shared_ptr<const DedupIndex> Deduplicator::BuildIndex(std::span<const ChunkRecord> records,
                                                           const CheckpointWriter& writer,
                                                           std::string directory) {
  const MutexLock lock(mutex_);
  auto index = std::make_shared<DedupIndex>();
  index->directory = std::move(directory);
  std::map<uint32_t, uint32_t> numbers;
  for (const auto& [key, record] : first_record_) {
    ChunkPlace place = records[record].place;
    const auto [number, is_new] = numbers.try_emplace(place.file, index->files.size());
    if (is_new) {
      index->files.push_back({writer.NameOf(place.file), source_.Stat(writer.PathOf(place.file)),
                              place.file >= writer.copies_file()});
    }
    place.file = number->second;
    index->chunks.emplace(key, place);
  }
  return index;
}

}  // namespace tensorkeep
