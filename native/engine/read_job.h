#pragma once

#include <deque>

#include "checkpoint/array_type.h"
#include "checkpoint/reader.h"
#include "codec/cast.h"
#include "engine/engine.h"

namespace tensorkeep {

struct ReadRequest {
  struct Target {
    uint32_t array = 0;  // In the checkpoint's index.
    // Where its bytes go, valid until the job has released them: the whole array to `data`, or
    // parts of it to `shards`, for which only the chunks that they touch are read. With neither,
    // it is only checked.
    uint8_t* data = nullptr;
    std::vector<Shard> shards;
    std::optional<Cast> cast;  // From the stored dtype to the target's.
  };

  std::shared_ptr<const OpenCheckpoint> checkpoint;
  std::vector<ArrayType> types;  // One for each of the index's documents.
  std::vector<Target> targets;   // No two overlap.
  bool past_damage = false;      // Whether to read on after the first damage.
  bool fresh_targets = false;    // Whether the targets' pages are still untouched.
};

// The restore pipeline. Neighbouring chunks are read in one piece, and then checked and decoded
// straight into their targets, while other pieces are being read.
class ReadJob : public Job {
 public:
  explicit ReadJob(ReadRequest request);

  // Damage does not fail the job. At most one entry per array; valid once the job is done.
  const std::vector<Damage>& damage() const { return damage_; }

 private:
  struct Piece {
    const StoredChunk* stored;
    const ReadRequest::Target* target;
    const ArrayType* type;
    uint64_t index;  // In the array's grid.
    // Where the whole chunk lies in one of its targets, if anywhere. It is decoded straight there.
    uint8_t* place = nullptr;
  };

  // Pieces that lie side by side in one file.
  struct Extent {
    std::span<const Piece> pieces;
    uint64_t offset = 0;
    size_t size = 0;
    size_t scratch_bytes = 0;  // Room to decode a chunk that is not one range of its target.
    MutableBytes memory;
    Pages own_memory;  // In place of the engine's, for a foreign chunk that is too large for that.
    size_t size_read = 0;
    std::optional<Error> read_error;
    std::vector<Damage> damage;
  };

  std::optional<Task> Next(Lane lane, Resources& resources) override;
  bool NeedsCallerMemory() const override { return !Finished(); }
  bool Finished() const override;
  void LetGo(Resources& resources) override;

  bool TryToLend(Extent& extent, Resources& resources);
  void TakeBack(Extent& extent, Resources& resources);
  void Record(const Damage& damage);

  // The bodies of tasks.
  void Plan();
  void AddPiece(Piece piece);
  void GroupIntoExtents();
  void Read(Extent& extent) const;
  void Decode(Extent& extent) const;
  static Bytes DecodePiece(const Piece& piece, const Extent& extent);
  static void Deliver(const Piece& piece, Bytes chunk);

  ReadRequest request_;
  std::vector<Piece> pieces_;
  std::vector<Extent> extents_;  // A task touches only its own.

  bool planning_ = false;
  bool planned_ = false;
  size_t next_extent_ = 0;
  size_t outsize_extents_ = 0;  // In flight.
  std::deque<Extent*> read_;
  std::vector<Damage> damage_;
  std::vector<bool> array_is_damaged_;
};

}  // namespace tensorkeep
