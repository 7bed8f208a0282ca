#include "codec/chunk_scan.h"

#include <algorithm>
#include <random>

#include "base/random_id.h"
#include "codec/crc32c.h"

namespace tensorkeep {

const FingerprintKey& FingerprintKey::OfProcess() {
  // Only the seed comes from the device, whose RDSEED may take 50 microseconds for each word.
  static const FingerprintKey key = FromSeed(RandomId() + RandomId() + RandomId());
  return key;
}

FingerprintKey FingerprintKey::FromSeed(std::string_view seed) {
  const Bytes bytes = AsBytes(seed);
  std::seed_seq sequence(bytes.begin(), bytes.end());
  std::mt19937 next_word(sequence);
  FingerprintKey key;
  for (vector::HashKey& level : key.levels)
    std::ranges::generate(level, [&] { return static_cast<uint32_t>(next_word()); });
  key.id = next_word();
  key.id = (key.id << 32) | next_word();
  return key;
}

ChunkScan::ChunkScan(Bytes source, Options options)
    : source_(source),
      options_(options),
      size_(options.cast == nullptr
                ? source.size()
                : source.size() / options.cast->from_size() * options.cast->to_size()),
      parts_(options.key != nullptr ? DivideRoundingUp(size_, vector::kTileBytes) : 0) {}

size_t ChunkScan::InSource(size_t offset) const {
  const Cast* const cast = options_.cast;
  return cast == nullptr ? offset : offset / cast->to_size() * cast->from_size();
}

Bytes ChunkScan::ElementsAt(size_t offset, size_t size, uint8_t* room) const {
  if (options_.cast == nullptr) return source_.subspan(offset, size);
  options_.cast->Run(&source_[InSource(offset)], room, size / options_.cast->to_size());
  return {room, size};
}

void ChunkScan::Split(size_t offset, size_t size, size_t width, uint8_t* planes, size_t stride) {
  const auto scan = vector::Fastest().scan;
  const vector::HashKey* const key =
      options_.key != nullptr ? &options_.key->levels.at(level_) : nullptr;
  const size_t plane_bytes = width == 0 ? 0 : vector::kTileBytes / width;
  alignas(64) std::array<uint8_t, vector::kTileBytes> room;
  for (size_t at = offset; at < offset + size; at += room.size(), planes += plane_bytes) {
    const Bytes elements = ElementsAt(at, std::min(room.size(), offset + size - at), room.data());
    Bytes tile = elements;
    if (elements.size() % vector::kTileUnit != 0) {
      tile = Bytes(room).first(RoundUp(elements.size(), vector::kTileUnit));
      std::memmove(room.data(), elements.data(), elements.size());
      std::fill(room.data() + elements.size(), room.data() + tile.size(), 0);
    }
    const vector::Hash hash = scan(tile, key, width, planes, stride);
    if (key != nullptr) parts_[at / room.size()] = hash;
    if (options_.finite != nullptr) kinds_ |= options_.finite->Of(elements);
  }
}

vector::ReadAhead ChunkScan::AheadOf(size_t offset, size_t size, size_t symbols) const {
  const size_t first = InSource(std::min(offset, size_));
  const size_t end = InSource(std::min(offset + size, size_));
  const auto start = reinterpret_cast<uintptr_t>(source_.data());
  return {start + first, start + end, DivideRoundingUp(end - first, std::max<size_t>(symbols, 1))};
}

uint64_t ChunkScan::Prefix() const {
  std::array<uint8_t, 256> room;
  return (uint64_t{size_} << 32) | Crc32c(ElementsAt(0, std::min(room.size(), size_), room.data()));
}

Fingerprint ChunkScan::fingerprint() const {
  if (parts_.size() == 1) return parts_[0];
  ChunkScan next({reinterpret_cast<const uint8_t*>(parts_.data()), std::span(parts_).size_bytes()},
                 {.key = options_.key});
  next.level_ = level_ + 1;
  next.Skim();
  return next.fingerprint();
}

}  // namespace tensorkeep
