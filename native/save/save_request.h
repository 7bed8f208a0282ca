#pragma once

#include "save/item_save.h"
#include "scheduler/job.h"
#include "system/service.h"

namespace tensorkeep {

// What makes a save one that all processes of a cluster take part in.
struct ClusterRequest {
  Service* coordinator = nullptr;  // lib/cluster/worker/saves.ts serves it.
  size_t number = 0;               // The save's number, in the order of the calls.
  bool is_primary = false;
  std::string facts;         // All that the processes must agree on, for DescribeDifferences.
  std::string announcement;  // The primary's becomes part of the others' results.
};

struct SaveRequest {
  std::string path;
  bool overwrite = false;
  int level = 0;
  // A plain save has one unnamed item. A step may have several named items; an unnamed one comes
  // last.
  std::vector<ItemRequest> items;
  // The saves of one run go to the disk one after the other, in the order of their calls.
  std::shared_ptr<Run> run;
  bool incremental = false;  // Without it, no chunks are deduplicated, even within a step.
  std::string staying_step;  // The argument of Run::SourceOfNextStep.
  std::vector<Document> step_documents;
  std::string more_step_notes;  // Members for the JSON of kStepNotesFile, each after a comma.
  std::optional<ClusterRequest> cluster;
  Readers readers;  // The readers of a conversion's source.

  bool may_copy_first = true;  // Whether a SnapshotChoice decides, which goes by the clock.

  // Some storages take one write at a time for each file, and parallel ones spread files over their
  // servers. So there are Settings::io_streams files, unless they would be smaller than this.
  size_t min_bytes_per_file = 16 * kMiB;
};

struct SaveResult {
  bool committed = false;
  uint64_t stored_bytes = 0;
  uint64_t written_bytes = 0;          // Without those that were linked, or are other processes'.
  uint64_t device_snapshot_bytes = 0;  // The bytes that devices have copied to spare memory.
  bool pinning_refused = false;
  std::string step_notes;  // The text of kStepNotesFile, for a step.
  std::string announcement;
  std::optional<Error> base_error;  // Why the base could not be used.
  std::optional<Error>
      inherited_damage;  // Damage in an earlier step, which the save has got round.
  // The times from the job's creation until it was first to use the disk, and until its last chunk
  // was written.
  Clock::duration until_begun{};
  Clock::duration until_written{};
};

}  // namespace tensorkeep
