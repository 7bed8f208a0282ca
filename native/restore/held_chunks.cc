#include "restore/held_chunks.h"

namespace tensorkeep {
namespace {

// The copy that would gather the chunk's elements from its target.
Region RegionInTarget(const HeldChunks::Chunk& chunk) {
  const ChunkGrid& grid = chunk.index.TypeOf(chunk.stored).grid;
  const size_t item_size = chunk.target.ItemSizeOf(grid);
  return Overlap(grid.whole(), grid.BoxOf(chunk.stored.number), item_size).value_or(Region());
}

const uint8_t* AddressOf(const HeldChunks::Chunk& chunk) {
  return chunk.target.data + RegionInTarget(chunk).from_offset;
}

Fingerprint FingerprintInTarget(const HeldChunks::Chunk& chunk) {
  const Region region = RegionInTarget(chunk);
  Bytes elements(chunk.target.data + region.from_offset, region.from_span());
  std::vector<uint8_t> gathered;
  if (elements.size() > region.bytes()) {
    gathered.reserve(region.bytes());
    region.ForEachRun([&](size_t from, size_t /*to*/) {
      const uint8_t* const run = chunk.target.data + from;
      gathered.insert(gathered.end(), run, run + region.run_bytes);
    });
    elements = gathered;
  }
  ChunkScan scan(elements, {.key = &FingerprintKey::OfProcess()});
  scan.Skim();
  return scan.fingerprint();
}

}  // namespace

HeldChunks::Identity HeldChunks::IdentityOf(const Chunk& chunk) {
  const ArrayIndex& index = chunk.index;
  const std::string_view document = index.documents[index.arrays[chunk.stored.array].type];
  const std::hash<std::string_view> hash;
  return {index.FingerprintOf(chunk.stored)->fingerprint, index.fingerprint_key, hash(document),
          chunk.target.cast ? hash(chunk.target.cast->to_name()) : 0};
}

std::optional<Fingerprint> HeldChunks::FingerprintAtDelivery(const Chunk& chunk) {
  const Identity identity = IdentityOf(chunk);
  const uint8_t* const address = AddressOf(chunk);
  const MutexLock lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end() || found->second.stored != identity) return std::nullopt;
  return found->second.in_memory;
}

bool HeldChunks::WasDelivered(const Chunk& chunk) {
  return FingerprintAtDelivery(chunk).has_value();
}

bool HeldChunks::Holds(const Chunk& chunk) {
  return FingerprintAtDelivery(chunk) == FingerprintInTarget(chunk);
}

void HeldChunks::NoteDelivered(const Chunk& chunk) {
  const Entry entry{IdentityOf(chunk), FingerprintInTarget(chunk)};
  const uint8_t* const address = AddressOf(chunk);
  const MutexLock lock(mutex_);
  entries_.insert_or_assign(address, entry);
}

}  // namespace tensorkeep
