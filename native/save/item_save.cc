#include "save/item_save.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "codec/crc32c.h"
#include "format/layout.h"
#include "storage/files.h"
#include "storage/object_store.h"

namespace tensorkeep {
namespace {

// Zeroes the rest of the last page, and returns the size with that.
size_t Pad(MutableBytes out, size_t size) {
  const size_t padded = RoundUp(size, kDirectAlignment);
  std::fill(out.data() + size, out.data() + padded, 0);
  return padded;
}

// A smaller item is read again in less time than one more file takes.
bool IsWorthFingerprints(const SavePlan& plan) {
  uint64_t bytes = 0;
  for (const NamedArray& array : plan.arrays()) bytes += array.type->grid.array_bytes();
  return bytes >= 256 * kKiB;
}

}  // namespace

ItemSave::ItemSave(Repository& repository, ItemRequest request, OutputFiles output_files, Run* run,
                   bool deduplicate)
    : outputs(std::move(output_files)),
      snapshot(std::make_unique<Snapshot>(request.plan, std::move(request.sources))),
      batches_with_caller(request.plan->batches().size()),
      repository_(repository),
      name_(std::move(request.name)),
      plan_(std::move(request.plan)),
      documents_(std::move(request.documents)),
      base_(std::move(request.base)),
      file_count_(outputs.file_count()),
      run_(run),
      deduplicate_(deduplicate),
      stores_fingerprints_(!request.fingerprint_seed.empty() && IsWorthFingerprints(*plan_)),
      key_(request.fingerprint_seed.empty() ? FingerprintKey::OfProcess()
                                            : FingerprintKey::FromSeed(request.fingerprint_seed)),
      deduplicator_(repository, plan_->arrays(), key_),
      replicas_(*plan_, snapshot->device_names()),
      records_(plan_->written_chunks()),
      digests_(plan_->ranks().size() > 1 ? plan_->arrays().size() : 0),
      kinds_(request.check_finite ? plan_->arrays().size() : 0) {}

void ItemSave::Begin(const std::string& save_directory, PendingSyncs* syncs) {
  traits_ = repository_.sink().TraitsOf(save_directory);
  directory_ = std::make_unique<SealedDirectory>(repository_.sink(),
                                                 JoinNonEmpty(save_directory, name_), syncs);
  // The step's own files lie in any directory above the item's, so sealing the step syncs that.
  if (!name_.empty())
    SealedDirectory(repository_.sink(), save_directory).Prepare(JoinPath(name_, kSealFile));
  writer_ = std::make_unique<CheckpointWriter>(repository_.sink(), *directory_, file_count_,
                                               plan_->EncodedBound());
  if (!deduplicate_) return;
  if (source_) deduplicator_.InheritFromRun(*run_, *source_, name_, *writer_, OwnChunks());
  if (!base_.empty()) InheritFromBase(run_ != nullptr && !run_->NewestSteps(1).empty());
}

// Whether the source may be a step whose chunks are not known from saving it, as after a restart.
bool ItemSave::MayReadBack() {
  return run_ != nullptr && (!source_ || deduplicator_.ReadsBack(*run_, *source_, name_));
}

// Tells which chunks this process writes. Null if it writes all, or reads no step back.
Deduplicator::IsOwn ItemSave::OwnChunks() {
  if (plan_->ranks().size() == 1 || !MayReadBack()) return nullptr;
  std::unordered_set<std::string> keys;
  for (const Batch& batch : plan_->batches()) {
    if (batch.role != ChunkRole::kWrite) continue;
    for (const SavePlan::Chunk& chunk : plan_->ChunksOf(batch)) {
      keys.insert(Concat(plan_->arrays()[chunk.array].name, kZarrChunkKey,
                         plan_->TypeOf(chunk).grid.Coordinates(chunk.index)));
    }
  }
  return [keys = std::move(keys)](std::string_view array, std::string_view coordinates) {
    return keys.contains(Concat(array, kZarrChunkKey, coordinates));
  };
}

ItemSave::Work ItemSave::FingerprintStored() {
  constexpr uint64_t kBytesPerTask = 32 * kMiB;
  if (!deduplicate_ || (base_.empty() && !MayReadBack())) return {};
  const size_t parts = plan_->written_bytes() / kBytesPerTask + 1;
  Work work;
  for (size_t part = 0; part < parts; ++part)
    work.emplace_back(
        [this, part, parts] { deduplicator_.FingerprintStored(part, parts, *writer_); });
  return work;
}

// A base only saves room, so a save goes on without one that it cannot use.
void ItemSave::InheritFromBase(bool may_be_missing) {
  try {
    if (!IsLocal(base_) || !IsLocal(directory_->path()))
      throw Error(Code::kUnsupported, "an object store has no hard links");
    deduplicator_.InheritFromBase(base_, *writer_);
  } catch (const Error& error) {
    base_error_ = error.In(Concat("the base ", base_));
    if (error.code() == Code::kNotFound && !may_be_missing) throw Error(*base_error_);
  }
}

ItemFindings ItemSave::findings() const {
  const auto names = std::make_shared<std::unordered_set<std::string_view>>();
  ItemFindings found{name_, {}, [this, names](const std::string& name) {
                       if (names->empty()) {
                         for (const NamedArray& array : plan_->arrays()) names->insert(array.name);
                       }
                       return names->contains(name);
                     }};
  for (size_t array = 0; array < kinds_.size(); ++array) {
    if (kinds_[array] > kFiniteNumbers)
      found.non_finite.emplace(plan_->arrays()[array].name, kinds_[array]);
  }
  return found;
}

Bytes ItemSave::ReadAndDigest(const SavePlan::Chunk& chunk, Bytes staged, MutableBytes scratch) {
  if (chunk.role == ChunkRole::kCompare) {
    staged.empty() ? replicas_.AddInShard(chunk, snapshot->ShardInPlace(chunk))
                   : replicas_.AddStaged(chunk, &staged[chunk.staged_at]);
    return {};
  }
  const Bytes bytes(
      staged.empty() ? snapshot->ChunkInPlace(chunk, scratch) : &staged[chunk.staged_at],
      plan_->SourceGridOf(chunk.array).chunk_bytes());
  // A sum, so that the chunks can come in any order.
  if (plan_->IsCommon(chunk.array)) digests_[chunk.array] += Crc32c(bytes) * (2 * chunk.index + 1);
  replicas_.AddStaged(chunk, bytes.data());
  return bytes;
}

void ItemSave::Check(const Batch& batch) {
  std::vector<uint8_t> scratch(batch.scratch_bytes);
  for (const SavePlan::Chunk& chunk : plan_->ChunksOf(batch)) ReadAndDigest(chunk, {}, scratch);
}

// `room` holds the chunk if it cannot be cast as it is read.
ChunkScan ItemSave::ScanOf(const SavePlan::Chunk& chunk, Bytes source, bool fingerprints,
                           std::vector<uint8_t>& room) const {
  const SavePlan::Source& given = plan_->SourceOf(chunk.array);
  ChunkScan::Options options{given.conversion ? &given.conversion->cast : nullptr,
                             kinds_.empty() ? nullptr : &given.finite,
                             fingerprints ? &key_ : nullptr};
  if (options.cast == nullptr || options.cast->keeps_zeros()) return {source, options};
  room.resize(plan_->TypeOf(chunk).grid.chunk_bytes());
  const Cast& cast = *std::exchange(options.cast, nullptr);
  cast.Run(source.data(), room.data(), room.size() / cast.to_size());
  plan_->ClearGapsAfterCast(chunk, room);
  return {room, options};
}

ItemSave::Encoded ItemSave::Encode(const Batch& batch, Bytes staged, MutableBytes out, int level,
                                   bool knows_stored) {
  const MutableBytes scratch =
      staged.empty()
          ? out.subspan(RoundUp(batch.encoded_bytes, kDirectAlignment), batch.scratch_bytes)
          : MutableBytes();
  std::vector<uint8_t> cast_room;
  Encoded result;
  for (size_t next = batch.first; const SavePlan::Chunk& chunk : plan_->ChunksOf(batch)) {
    const size_t record = next++;
    const ArrayType& type = plan_->TypeOf(chunk);
    const Bytes source = ReadAndDigest(chunk, staged, scratch);
    if (batch.role == ChunkRole::kCheck || batch.role == ChunkRole::kCompare) continue;
    try {
      PrefetchIfShort(source);
      const bool has_key = deduplicate_ && batch.role == ChunkRole::kWrite &&
                           type.grid.chunk_bytes() >= Deduplicator::kMinBytes;
      ChunkScan scan = ScanOf(chunk, source, has_key, cast_room);
      std::optional<ChunkKey> key;
      if (has_key && knows_stored && deduplicator_.MayKnow(scan.Prefix())) {
        scan.Skim();
        key = ChunkKey::Of(scan, type.codec);
      }
      Bytes encoded;
      if (!key || !deduplicator_.Knows(*key)) {
        const MutableBytes room = out.subspan(result.size, type.codec.EncodedBound(scan.size()));
        PrefetchIfShort(room);
        encoded = type.codec.Encode(scan, level, room);
        if (has_key) key = ChunkKey::Of(scan, type.codec);
      }
      if (!kinds_.empty()) kinds_[chunk.array] |= scan.kinds();
      if (batch.role == ChunkRole::kSendPart) {
        const size_t elements =
            plan_->BytesInSlices(chunk) / plan_->SourceGridOf(chunk.array).item_size();
        const MutexLock lock(parts_mutex_);
        parts_.push_back({chunk.array, chunk.index, elements, std::string(AsText(encoded))});
        continue;
      }
      records_[record] = {chunk.array, chunk.index};
      if (key && !knows_stored) result.unchecked.emplace_back(record, *key);
      if (key && knows_stored && deduplicator_.Reuse(record, *key, result.inherited)) continue;
      records_[record].place = {.offset = result.size,
                                .length = static_cast<uint32_t>(encoded.size()),
                                .checksum = ChunkCodec::Checksum(encoded)};
      result.size += encoded.size();
    } catch (const Error& error) {
      throw error.In(plan_->PathOf(chunk.array));  // A cast has refused a number.
    }
  }
  result.size = Pad(out, result.size);
  return result;
}

void ItemSave::DropStored(const Batch& batch, Encoded& encoded, MutableBytes out) {
  for (const auto& [record, key] : std::exchange(encoded.unchecked, {})) {
    if (deduplicator_.Reuse(record, key, encoded.inherited)) records_[record].place = {};
  }
  size_t size = 0;
  for (ChunkRecord& record : std::span(records_).subspan(batch.first, batch.count)) {
    ChunkPlace& place = record.place;
    if (place.offset != size)
      std::memmove(out.data() + size, out.data() + place.offset, place.length);
    place.offset = std::exchange(size, size + place.length);
  }
  encoded.size = Pad(out, size);
}

void ItemSave::Write(const Batch& batch, Bytes encoded, OutputFiles::Place place,
                     const OutputFiles::File& file) {
  writer_->Write(place.file, place.offset, encoded, traits_.takes_any_order ? file.size : 0,
                 file.buffer);
  // The locations of deduplicated chunks are filled in later.
  for (ChunkRecord& record : std::span(records_).subspan(batch.first, batch.count)) {
    record.place.file = place.file;
    record.place.offset += place.offset;
  }
}

ItemSave::Work ItemSave::FinishDataFiles() {
  Work work;
  for (uint32_t file = 0; file < file_count_; ++file) {
    work.emplace_back([this, file] { writer_->FinishDataFile(file); });
  }
  return work;
}

// Compares the replicas, and gives the chunks that were not written their locations. Only the first
// call does anything.
void ItemSave::Settle() {
  if (std::exchange(is_settled_, true)) return;
  CompareReplicas();
  deduplicator_.Settle(records_, *writer_);
  if (stores_fingerprints_) fingerprints_ = deduplicator_.Fingerprints();
}

ItemSave::Work ItemSave::WriteMetadata() {
  Work work{[this] {
    Settle();
    writer_->FinishDataFile(writer_->copies_file());
    writer_->WriteIndex(plan_->arrays(), records_, fingerprints_, key_.id);
  }};
  for (const auto documents : {plan_->documents(), std::span(documents_)}) {
    for (const Document& document : documents)
      work.emplace_back([this, &document] { directory_->Write(document); });
  }
  return work;
}

void ItemSave::LeaveRankIndex(const std::string& target) {
  Settle();
  writer_->FinishDataFile(writer_->copies_file());
  BuildDedupIndex(target);
  const MutexLock lock(parts_mutex_);
  RankIndex index{.files = writer_->DataFiles(),
                  .records = std::move(records_),
                  .fingerprints = std::move(fingerprints_),
                  .parts = std::move(parts_),
                  .digests = Digests(),
                  .replicas = replicas_.Digests(),
                  .kinds = {kinds_.begin(), kinds_.end()}};
  WriteDurably(repository_.sink(), RankIndexPath(directory_->path(), plan_->rank()),
               AsBytes(EncodeRankIndex(index)));
}

RankIndex ItemSave::TakeRankIndex(size_t rank) const {
  try {
    const std::string path = RankIndexPath(directory_->path(), rank);
    const std::optional<std::string> text = ReadTextFile(repository_, path, kMaxMetadataFileBytes);
    if (!text)
      throw Error(Code::kIo, "it is missing; all processes must save to storage that they share");
    repository_.sink().Remove(path, FileInfo::Kind::kOther);
    return DecodeRankIndex(AsBytes(*text));
  } catch (const Error& error) {
    throw error.In(Concat("the index of rank ", rank));
  }
}

void ItemSave::MergeRankIndexes(int level) {
  Settle();  // First, so that the writer knows which inherited files it has already.
  RankIndexMerger merger(plan_->arrays(), Digests(), *writer_);
  const MutexLock lock(parts_mutex_);
  merger.Add({.parts = std::move(parts_)}, level, records_);
  std::vector<size_t> others(plan_->ranks().begin(), plan_->ranks().end());
  std::erase(others, plan_->rank());
  // Several at a time, since shared storage takes long to answer; not all, since they can be large.
  constexpr size_t kGroup = 64;
  for (size_t first = 0; first < others.size(); first += kGroup) {
    std::vector<RankIndex> indexes(std::min(kGroup, others.size() - first));
    SeveralAtOnce(indexes.size(), [&](size_t i) { indexes[i] = TakeRankIndex(others[first + i]); });
    for (size_t i = 0; i < indexes.size(); ++i) {
      merger.Compare(others[first + i], indexes[i].digests, *plan_);
      replicas_.Compare(indexes[i].replicas);
      for (ChunkFingerprint entry : indexes[i].fingerprints) {
        entry.position += records_.size();
        fingerprints_.push_back(entry);
      }
      merger.Add(indexes[i], level, records_);
      for (size_t array = 0; array < indexes[i].kinds.size(); ++array)
        kinds_.at(array) |= indexes[i].kinds[array];
    }
  }
  merger.CheckComplete(records_);
}

uint64_t ItemSave::data_bytes() const {
  uint64_t bytes = 0;
  for (uint32_t file = 0; file <= file_count_; ++file) bytes += writer_->SizeOf(file);
  return bytes;
}

void ItemSave::Withdraw() noexcept {
  if (writer_) writer_->RemoveDataFiles();
}

void ItemSave::Committed() {
  if (source_ && deduplicate_) run_->SetDedupIndex(source_->bank, name_, std::move(dedup_index_));
}

void ItemSave::BuildDedupIndex(const std::string& target) {
  if (run_ == nullptr || !deduplicate_) return;
  dedup_index_ = deduplicator_.BuildIndex(records_, *writer_, target, JoinNonEmpty(target, name_));
}

}  // namespace tensorkeep
