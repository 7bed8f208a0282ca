#pragma once

#include "scheduler/job.h"

// Jobs that only take their turn on some devices, and need neither memory nor files of the engine.
namespace tensorkeep {

// One array, to be copied from one set of shards to another.
struct Move {
  size_t item_size;
  std::vector<Shard> from;
  std::vector<Shard> to;
};

// Where two shards overlap, one must be on a device and one addressable by the host.
std::shared_ptr<Job> NewTransferJob(std::span<const Move> moves);

// Keeps a device for a thread that the engine does not own, from Engine::WaitForDeviceTurn until
// Engine::OpenGate.
std::shared_ptr<Job> NewDeviceTurn(Device& device, ThreadId owner);

}  // namespace tensorkeep
