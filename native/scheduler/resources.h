#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "device/spare_pool.h"
#include "scheduler/arena.h"
#include "scheduler/chunk_cache.h"
#include "slicing/chunk_grid.h"

namespace tensorkeep {

// No task needs more transfer memory than this: an encoded chunk, and one more to assemble it in.
inline constexpr size_t kMaxTransferPerTask = 2 * kMaxChunkBytes + 64 * kKiB;
inline constexpr size_t kMinMemoryBudget = 16 * kMiB;

struct Settings {
  size_t threads = 1;  // The threads that compute. Others only wait for storage.
  std::vector<size_t> cores;
  size_t memory_budget = kMinMemoryBudget;
  // How long idle memory is kept. By default it follows the pauses between saves.
  std::optional<std::chrono::milliseconds> idle_timeout;
  size_t reserved_bytes = 0;  // Staging that is made ready at once and never trimmed.
  std::optional<size_t> device_snapshot_budget;  // See SparePool.

  // How many files a large save writes to a storage. By default, to one of the machine's own.
  size_t io_streams(std::string_view storage = "") const;
  // How many blocking operations the jobs on a storage share. At least 16, since a disk's queue
  // depth does not depend on the cores.
  size_t io_permits(std::string_view storage = "") const {
    return std::max<size_t>(16, io_streams(storage));
  }
};

class Job;

// What the jobs on one storage have in common, for as long as there are any. No two storages wait
// for the same permits or transfer memory, so one that stalls holds up no other.
struct StorageUse {
  size_t jobs = 0;
  size_t io_tasks = 0;  // The tasks that hold a permit.
  size_t syncs = 0;
  Arena* transfer = nullptr;  // The engine's, or `extra`. Null until one of them could be had.
  Arena extra;
  MutableBytes borrowed;  // The memory of `extra`, from staging.
  Arena fallback{
      kMaxTransferPerTask};  // Beyond the budget, and used only while `transfer` is null.
  // The job that found `transfer` full. It is served next, or smaller requests could starve it.
  const Job* next_served = nullptr;
};

// The memory budget under one set of settings. A job keeps the one that it was submitted under.
// Not thread-safe: the engine's lock guards it once it is in use.
class Resources {
 public:
  explicit Resources(Settings given);

  // Has the system provide the reserved pages, which takes long.
  void Reserve();

  // The first storage to ask gets the engine's transfer arena, until its jobs have ended. Another
  // gets one as large out of staging, or none if that is full. So does one that needs more, for the
  // many requests that it has in flight.
  void ClaimTransfer(StorageUse& storage, std::string_view name);

  // Returns the storage's entry if this was its last job, to be destroyed without the lock.
  std::map<std::string, StorageUse>::node_type EndJobOn(const std::string& name);

  // Whether it has idle memory beyond the reserve. Ask only while there are no jobs.
  bool CanTrim() const;

  size_t used() const;
  size_t pooled() const;

  const Settings settings;
  Arena transfer;  // Encoded chunks on their way to or from a file.
  Arena staging;   // Snapshots, encoded or not, and the buffers of uploads.
  ChunkCache cache{staging};
  const std::shared_ptr<SparePool> spare =
      std::make_shared<SparePool>(settings.device_snapshot_budget);
  std::map<std::string, StorageUse> storages;
  size_t peak = 0;

 private:
  bool transfer_is_taken_ = false;
};

}  // namespace tensorkeep
