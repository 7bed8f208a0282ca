#include "scheduler/resources.h"

#include <algorithm>
#include <utility>

#include "storage/files.h"

namespace tensorkeep {
namespace {

// Enough for every thread to hold two chunks, and every call in flight one.
size_t BytesForCalls(const Settings& settings, size_t calls) {
  return (2 * settings.threads + calls) * kMaxTransferPerTask / 2;
}

// A call for each permit, if that is a small part of the budget. Otherwise one for each stream,
// unless that leaves too little for snapshots.
size_t TransferBytes(const Settings& settings, std::string_view storage = "") {
  return std::max(
      {kMaxTransferPerTask,
       std::min(BytesForCalls(settings, settings.io_streams(storage)), settings.memory_budget / 2),
       std::min(BytesForCalls(settings, settings.io_permits()), settings.memory_budget / 16)});
}

}  // namespace

size_t Settings::io_streams(std::string_view storage) const {
  return std::max(std::clamp<size_t>(threads, 4, 64), MinParallelCalls(storage));
}

Resources::Resources(Settings given)
    : settings(std::move(given)),
      transfer(TransferBytes(settings)),
      staging(std::max(settings.memory_budget, transfer.capacity()) - transfer.capacity()) {}

void Resources::Reserve() {
  // Padding takes a little more than the tensors.
  staging.Reserve(settings.reserved_bytes + settings.reserved_bytes / 64, settings.threads,
                  settings.cores);
  transfer.Reserve(BytesForCalls(settings, settings.io_streams()), settings.threads,
                   settings.cores);
}

void Resources::ClaimTransfer(StorageUse& storage, std::string_view name) {
  if (storage.transfer != nullptr) return;
  const auto borrow = [&](size_t size) {
    const std::optional<MutableBytes> room = staging.TryTake(size);
    if (!room) return false;
    storage.extra = Arena(storage.borrowed = *room);
    storage.transfer = &storage.extra;
    return true;
  };
  const size_t wanted = std::min(TransferBytes(settings, name), staging.capacity() / 4);
  if (wanted > transfer.capacity() && borrow(wanted)) return;
  if (!std::exchange(transfer_is_taken_, true)) {
    storage.transfer = &transfer;
  } else {
    borrow(transfer.capacity());
  }
}

std::map<std::string, StorageUse>::node_type Resources::EndJobOn(const std::string& name) {
  StorageUse& storage = storages.at(name);
  if (--storage.jobs > 0) return {};
  if (storage.transfer == &transfer) transfer_is_taken_ = false;
  staging.Give(storage.borrowed);
  return storages.extract(name);
}

bool Resources::CanTrim() const {
  if (cache.has_pins()) return false;
  return pooled() > staging.reserved_pages().size() + transfer.reserved_pages().size() ||
         spare->HasIdle();
}

size_t Resources::used() const {
  size_t bytes = staging.lent() + transfer.lent();
  for (const auto& [name, storage] : storages)
    bytes += storage.fallback.lent() + storage.extra.lent() - storage.borrowed.size();
  return bytes;
}

size_t Resources::pooled() const {
  size_t bytes = staging.touched() + transfer.touched();
  for (const auto& [name, storage] : storages) bytes += storage.fallback.touched();
  return bytes;
}

}  // namespace tensorkeep
