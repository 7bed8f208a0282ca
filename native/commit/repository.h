#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>
#include "commit/transaction.h"
#include "format/step_reader.h"
#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// What one save, or one removal, had lying about when a sweep came.
struct Leftover {
  enum class State {
    kDead,       // Removed, unless it was a dry run.
    kLive,       // The save's lock is held.
    kUnknown,    // There are no locks here, or no permission.
    kDisplaced,  // The leftover has the only checkpoint of its path.
  };

  std::vector<std::string> paths;
  State state = State::kUnknown;
  std::optional<uint64_t> bytes;  // The size on a store, without unfinished uploads.
};

// A storage that checkpoints can be committed to. Thread-safe.
class Repository : public Source {
 public:
  // Makes the files in the directories of its transactions.
  virtual Sink& sink() = 0;

  virtual std::unique_ptr<Transaction> NewTransaction(std::string path,
                                                      Transaction::Options options) = 0;

  // Removes what dead transactions to the paths directly in `directory` have left, and reports on
  // live ones too. Throws if a removal fails.
  virtual std::vector<Leftover> Sweep(const std::string& directory, bool dry_run) = 0;

  // Creates the directory of a run, locks `lock_file` in it, and sweeps up after dead writers. Null
  // if the run has a live one.
  virtual std::unique_ptr<FileLock> LockRun(const std::string& lock_file) = 0;

  // Whether LockRun would find a live writer. It creates and sweeps nothing.
  virtual bool IsRunLocked(const std::string& /*lock_file*/) { return false; }

  // Like List, but throws kNotFound where a missing directory can be told from an empty one.
  virtual std::vector<std::string> ListRun(const std::string& directory) = 0;

  virtual StepFiles ReadStep(const std::string& path) = 0;

  // ReadStep for each of the paths, which lie directly in `directory`.
  virtual std::vector<StepFiles> ReadSteps(const std::string& /*directory*/,
                                           std::span<const std::string> paths) {
    std::vector<StepFiles> steps(paths.size());
    SeveralAtOnce(paths.size(), [&](size_t i) { steps[i] = ReadStep(paths[i]); });
    return steps;
  }

  // Brings up to date what ReadSteps keeps in a run to spare requests, if it keeps anything.
  virtual void IndexRun(const std::string& /*directory*/, size_t /*steps*/) {}

  // A quick look, for a path that is known to have been a step's.
  virtual bool HoldsStep(const std::string& path) = 0;

  // Takes steps away in the order given, each at once and durably, and then removes their files.
  // Any may be absent. Where that is a rename, `last_look` gets the step's index and its hidden
  // directory before that is emptied. It may be null, and is called from several threads.
  using LastLook = std::function<void(size_t index, const std::string& directory)>;
  virtual void RemoveSteps(std::span<const std::string> paths, const LastLook& last_look) = 0;

  // Puts a small file at a path, so that a reader finds the old contents or the new ones, whole.
  // Unless it is `durable`, power loss may leave anything there. It creates no directory. A crash
  // may leave one file whose name begins with the same name, until the path is next replaced.
  // Only one process at a time may replace a path.
  virtual void ReplaceFile(const std::string& path, Bytes bytes, bool durable) = 0;

  // Creates a directory for `readers`, and any missing ancestors, if the storage has directories.
  virtual void MakeDirectoryFor(const Readers& /*readers*/, const std::string& /*path*/) {}

  // Moves whatever is at `from` to a free path at once and durably, creating the directory above
  // that. False if the storage cannot rename.
  virtual bool RenameStep(const std::string& /*from*/, const std::string& /*to*/) { return false; }
};

// Commits by renaming a directory.
std::unique_ptr<Repository> NewDiskRepository(FileSystem& disk);

// Commits by writing a marker: see store_scratch.h. Paths are URLs, a directory exists while it has
// files, and nothing is renamed or linked.
std::unique_ptr<Repository> NewStoreRepository(ObjectStore& store);

class Drafts;

// `source` reads the same store. With `drafts`, its sink keeps the transaction's small files there.
std::unique_ptr<Transaction> NewStoreTransaction(Source& source, ObjectStore& store,
                                                 std::string path, Transaction::Options options,
                                                 Drafts* drafts = nullptr);

// The transaction that NewStoreTransaction gives for an artifact that is a single file.
std::unique_ptr<Transaction> NewStoreFileTransaction(Source& source, ObjectStore& store,
                                                     std::string path,
                                                     Transaction::Options options);

// The storage that a path or a URL lies in, by the table in schemes.cc. Never destroyed. Both throw
// kUnsupported if its scheme is unknown, and the second also if that can only be read.
Source& SourceFor(std::string_view path);
Repository& RepositoryFor(std::string_view path);

}  // namespace tensorkeep
