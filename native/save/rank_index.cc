#include "save/rank_index.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "codec/crc32c.h"
#include "format/layout.h"
#include "format/seal.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// The two directions of one layout, which `Visit` spells out once.
struct Encoder {
  std::string text;

  template <typename Integer>
  void operator()(const Integer& number) {
    text.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void operator()(const std::string& bytes) {
    Length(bytes);
    text += bytes;
  }
  void Length(const auto& items) { (*this)(uint64_t{items.size()}); }
};

struct Decoder {
  Bytes rest;

  Bytes Take(uint64_t size) {
    if (size > rest.size()) throw Corrupt("it is cut short");
    const Bytes taken = rest.first(size);
    rest = rest.subspan(size);
    return taken;
  }
  template <typename Integer>
  void operator()(Integer& number) {
    number = Load<Integer>(Take(sizeof number).data());
  }
  void operator()(bool& flag) { flag = Take(1)[0] != 0; }
  void operator()(std::string& bytes) { bytes = AsText(Take(Load<uint64_t>(Take(8).data()))); }
  void Length(auto& items) {
    const auto length = Load<uint64_t>(Take(8).data());
    if (length > rest.size()) throw Corrupt("it is cut short");
    items.resize(length);
  }
};

void Visit(auto& index, auto& coder) {
  const auto fields = [&](auto&... each) { (coder(each), ...); };
  coder.Length(index.files);
  for (auto& file : index.files) fields(file.name, file.size, file.inherited);
  coder.Length(index.records);
  for (auto& [array, chunk, place] : index.records)
    fields(array, chunk, place.file, place.offset, place.length, place.checksum);
  coder.Length(index.fingerprints);
  for (auto& entry : index.fingerprints) fields(entry);
  coder.Length(index.parts);
  for (auto& part : index.parts) fields(part.array, part.chunk, part.elements, part.encoded);
  coder.Length(index.digests);
  for (auto& digest : index.digests) fields(digest);
  coder.Length(index.replicas);
  for (auto& [array, slot, sum] : index.replicas) fields(array, slot, sum);
  coder.Length(index.kinds);
  for (auto& kinds : index.kinds) fields(kinds);
}

}  // namespace

std::string RankIndexPath(const std::string& checkpoint_directory, size_t rank) {
  return JoinPath(checkpoint_directory, Concat(kDataDirectory, "/rank-", rank, ".share"));
}

std::string EncodeRankIndex(const RankIndex& index) {
  Encoder encoder;
  Visit(index, encoder);
  encoder(Crc32c(AsBytes(encoder.text)));
  return std::move(encoder.text);
}

RankIndex DecodeRankIndex(Bytes bytes) {
  if (bytes.size() < sizeof(uint32_t)) throw Corrupt("it is cut short");
  Decoder decoder{bytes.first(bytes.size() - sizeof(uint32_t))};
  if (Crc32c(decoder.rest) != Load<uint32_t>(&bytes[decoder.rest.size()]))
    throw Corrupt("it does not match its checksum");
  RankIndex index;
  Visit(index, decoder);
  return index;
}

RankIndexMerger::RankIndexMerger(std::span<const NamedArray> arrays, std::vector<uint64_t> digests,
                                 CheckpointWriter& writer)
    : arrays_(arrays), digests_(std::move(digests)), writer_(writer) {}

void RankIndexMerger::Compare(size_t rank, std::span<const uint64_t> digests,
                              const SavePlan& plan) const {
  if (digests.size() != digests_.size()) throw Corrupt("it is for another tree");
  constexpr size_t kMaxNamed = 5;
  std::string names;
  size_t count = 0;
  for (size_t array = 0; array < digests.size(); ++array) {
    if (digests[array] != digests_[array] && count++ < kMaxNamed)
      names += Concat(count > 1 ? ", " : "", plan.PathOf(array));
  }
  if (count == 0) return;
  throw Error(Code::kMismatch,
              Concat("rank ", rank, " has other values than the primary in ", names,
                     count > kMaxNamed ? Concat(" and ", count - kMaxNamed, " more") : "",
                     "; only one would be kept. Wrap what is meant to differ in cluster.perRank(), "
                     "or shard it over cluster.devices"));
}

const ArrayType& RankIndexMerger::TypeOf(uint32_t array, uint64_t chunk) const {
  if (array >= arrays_.size() || chunk >= arrays_[array].type->grid.chunk_count())
    throw Corrupt("it has a chunk that is in no array");
  return *arrays_[array].type;
}

void RankIndexMerger::Add(const RankIndex& index, int level, std::vector<ChunkRecord>& records) {
  std::vector<uint32_t> numbers;
  for (const SealedFile& file : index.files) {
    if (!StaysInside(file.name)) throw Corrupt("it names a file outside the checkpoint");
    numbers.push_back(file.size > 0 ? writer_.Adopt(file) : 0);
  }
  for (ChunkRecord record : index.records) {
    TypeOf(record.array, record.chunk);
    ChunkPlace& place = record.place;
    if (place.file >= numbers.size() || place.length == 0 ||
        place.offset + place.length > index.files[place.file].size) {
      throw Corrupt("it has a chunk that is in no file");
    }
    place.file = numbers[place.file];
    records.push_back(record);
  }
  for (const RankIndex::Part& part : index.parts) AddPart(part, level, records);
}

void RankIndexMerger::AddPart(const RankIndex::Part& part, int level,
                              std::vector<ChunkRecord>& records) {
  const ArrayType& type = TypeOf(part.array, part.chunk);
  const ChunkGrid& grid = type.grid;
  const ChunkCodec& codec = type.codec;
  if (part.encoded.size() < sizeof(uint32_t)) throw Corrupt("it has an empty part");
  std::vector<uint8_t> bytes(grid.chunk_bytes());
  codec.Decode(AsBytes(part.encoded), ChunkCodec::Checksum(AsBytes(part.encoded)), bytes);
  Assembly& assembly = assemblies_[{part.array, part.chunk}];
  assembly.bytes.resize(bytes.size());
  std::ranges::transform(assembly.bytes, bytes, assembly.bytes.begin(), std::bit_or<uint8_t>());
  assembly.elements += part.elements;
  if (assembly.elements != grid.BytesInside(part.chunk) / grid.item_size()) return;

  bytes.resize(codec.EncodedBound(grid.chunk_bytes()));
  const Bytes encoded = codec.Encode(assembly.bytes, level, bytes);
  const uint32_t file = writer_.copies_file();
  records.push_back({part.array,
                     part.chunk,
                     {file, writer_.Append(file, encoded), static_cast<uint32_t>(encoded.size()),
                      ChunkCodec::Checksum(encoded)}});
  assemblies_.erase({part.array, part.chunk});
}

void RankIndexMerger::CheckComplete(std::span<const ChunkRecord> records) const {
  const auto refusal = [&](size_t array, std::string_view what) {
    return Error(Code::kMismatch,
                 Concat("the processes' indexes of ", arrays_[array].name, " ", what));
  };
  if (!assemblies_.empty())
    throw refusal(assemblies_.begin()->first.first, "leave a gap or overlap");
  std::vector<std::vector<bool>> seen;
  seen.reserve(arrays_.size());
  for (const NamedArray& array : arrays_) seen.emplace_back(array.type->grid.chunk_count());
  for (const ChunkRecord& record : records) {
    if (seen[record.array][record.chunk]) throw refusal(record.array, "overlap");
    seen[record.array][record.chunk] = true;
  }
  for (size_t array = 0; array < seen.size(); ++array) {
    if (std::ranges::find(seen[array], false) != seen[array].end())
      throw refusal(array, "leave a gap");
  }
}

std::string DescribeDifferences(std::string_view primary, std::string_view other,
                                size_t other_rank) {
  const auto for_each = [](std::string_view facts, const auto& visit) {
    while (!facts.empty()) {
      std::string_view fact = TakeUntil(facts, '\n');
      const std::string_view path = TakeUntil(fact, '\t');
      visit(path, fact);
    }
  };
  std::unordered_map<std::string_view, std::string_view> unmatched;
  for_each(other,
           [&](std::string_view path, std::string_view fact) { unmatched.emplace(path, fact); });

  constexpr size_t kMaxListed = 10;
  std::string text;
  size_t count = 0;
  const auto differ = [&](std::string_view path, std::string_view ours, std::string_view theirs) {
    if (ours != theirs && count++ < kMaxListed)
      text += Concat("\n  ", path, ": the primary has ", ours, ", rank ", other_rank, " ", theirs);
  };
  for_each(primary, [&](std::string_view path, std::string_view fact) {
    const auto found = unmatched.extract(path);
    differ(path, fact, found ? found.mapped() : "nothing");
  });
  for_each(other, [&](std::string_view path, std::string_view fact) {
    if (unmatched.contains(path)) differ(path, "nothing", fact);
  });
  if (count > kMaxListed) text += Concat("\n  and ", count - kMaxListed, " more");
  return count > 0 ? text : " They have the same keys, in another order.";
}

}  // namespace tensorkeep
