#pragma once

#include <unordered_map>

#include "base/mutex.h"
#include "restore/read_target.h"

namespace tensorkeep {

// HeldChunks remembers which chunks some tensors were last filled with, so that a read into the
// same tensors can skip those that have not changed. Thread-safe.
//
// A chunk is skipped only if its stored fingerprint is that of the chunk which was delivered, and
// the memory still has the fingerprint that it had then. So a write to the tensors is noticed.
class HeldChunks {
 public:
  // A Chunk is a stored chunk that has a fingerprint, on its way to `target.data`.
  struct Chunk {
    const ArrayIndex& index;
    const StoredChunk& stored;
    const ReadTarget& target;
  };

  // Whether an equal chunk was the last to be delivered to its place. Reads no tensor.
  bool WasDelivered(const Chunk& chunk);

  // Whether it was delivered, and is still there.
  bool Holds(const Chunk& chunk);

  void NoteDelivered(const Chunk& chunk);

 private:
  struct Identity {
    Fingerprint fingerprint;
    uint64_t key;
    size_t type;  // The hash of its array's zarr.json.
    size_t cast;  // The hash of the name of the dtype that it was cast to, or 0.

    bool operator==(const Identity&) const = default;
  };

  struct Entry {
    Identity stored;
    Fingerprint in_memory;
  };

  static Identity IdentityOf(const Chunk& chunk);
  std::optional<Fingerprint> FingerprintAtDelivery(const Chunk& chunk);

  Mutex mutex_;
  // The entries by the address of each chunk's first element.
  std::unordered_map<const uint8_t*, Entry> entries_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
