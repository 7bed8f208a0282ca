#pragma once

#include "commit/repository.h"
#include "commit/store_scratch.h"

// What saves, sweeps and pruning all do to the prefix of a checkpoint on an object store.
namespace tensorkeep {

// A prefix, as requests in this order found it: the marker, the files, the saves. So as long as the
// marker stays the same, a file that no save has a note for is the marker's, or nobody's.
struct Survey {
  static Survey Of(ObjectStore& store, const std::string& target,
                   const std::function<bool(const ObjectInfo&)>& enough = nullptr);
  // In one round trip, for a prefix that nobody else writes to.
  static Survey Alone(ObjectStore& store, const std::string& target);
  // Here the marker comes last, so a save that had ended by then is known to be committed or not.
  static Survey WithoutFiles(ObjectStore& store, const std::string& target);

  bool IsCurrent(ObjectStore& store) const;
  bool IsCommitted(const StagedSave& save) const {
    return marker && marker->writer == save.names.id;
  }
  const StagedSave* committed() const {
    return marker ? SaveWithId(saves, marker->writer) : nullptr;
  }
  bool hidden() const;
  bool NotedBy(const std::string& url, const std::function<bool(const StagedSave&)>& which) const;

  std::string target;
  std::optional<ObjectInfo> marker;
  std::vector<ObjectInfo> files;   // Without those below.
  std::vector<ObjectInfo> staged;  // What belongs to the saves.
  std::vector<StagedSave> saves;
  bool vacant = false;  // For a transaction to decide.
};

// False if the condition is unmet, or `from` is not there.
bool CopyObject(ObjectStore& store, const std::string& from, const std::string& to,
                const ObjectStore::PutOptions& options);

// Copies a staged file to its fixed name, on a condition. False if that or the file is not there.
bool PlaceDocument(ObjectStore& store, const StoreScratch& save, const std::string& name,
                   const std::string& if_etag);

// Gives the fixed names the files of whichever save is committed. The caller must hold a save's
// lease: one of these writes can arrive after another commit, and that must keep its copies.
void Settle(ObjectStore& store, const std::string& target);

// Removes the scratch of the committed save, if the fixed names have its files and no save lives.
void DropCopies(ObjectStore& store, const Survey& survey, std::chrono::milliseconds lease);

// Removes a save that is not committed and cannot be, with its data files, except those that
// `spared` has too: a second try to copy a step uses the same names as the first.
void RemoveSave(ObjectStore& store, const StagedSave& save, const StagedSave* spared,
                bool keep_flags = false);

// Takes a checkpoint away in one step, and then removes its files. Nobody may be saving to it.
void RemovePrefix(ObjectStore& store, const std::string& target);

// Removes what dead saves and removals have left at `directory` and at the prefixes directly in it,
// and finishes their commits. One is dead if it has been silent for `lease`.
std::vector<Leftover> SweepPrefixes(ObjectStore& store, const std::string& directory,
                                    std::chrono::milliseconds lease, bool dry_run);

}  // namespace tensorkeep
