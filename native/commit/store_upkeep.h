#pragma once

#include <set>

#include "commit/repository.h"
#include "commit/store_scratch.h"

// What saves, sweeps and pruning all do to the prefix of a checkpoint on an object store.
namespace tensorkeep {

// Each retry means that another save to the same path has just committed.
inline constexpr int kCommitAttempts = 100;

// A prefix, as requests in this order found it: the marker, the files, the saves. So as long as the
// marker stays the same, a file that no save has a note for is the marker's, or nobody's.
struct Survey {
  static Survey Of(ObjectStore& store, const std::string& target,
                   const std::function<bool(const ObjectInfo&)>& enough = nullptr);
  // Surveys by one listing, which is in no such order, and does not tell the marker's writer.
  static Survey Listed(ObjectStore& store, const std::string& target,
                       const std::function<bool(const ObjectInfo&)>& enough = nullptr);
  // Here the marker comes last, so a save that had ended by then is known to be committed or not.
  static Survey WithoutFiles(ObjectStore& store, const std::string& target);

  bool IsCurrent(ObjectStore& store) const;
  bool IsCommitted(const StagedSave& save) const {
    return marker && marker->writer == save.names.id;
  }
  const StagedSave* committed() const {
    return marker ? SaveWithId(saves, marker->writer) : nullptr;
  }
  bool has_commit() const { return marker && !IsVoid(marker); }
  // Whether a void marker or a flag says that some files with fixed names are no checkpoint's.
  bool flagged() const;
  // Whether that goes for all of them. A flag says nothing of another program's later upload.
  bool hidden() const { return flagged() && foreign.empty(); }
  // Whether an unfinished removal has left the files, and no checkpoint has come since.
  bool removed() const;
  bool IsLater(const ObjectInfo& file) const;
  // Whether the prefix holds only what saves and removals leave that are not committed. That
  // includes the writes of a replaced writer which arrived after a sweep, its marker among them.
  // It looks at the files, up to the first that shows otherwise.
  bool HoldsOnlyRemains(ObjectStore& store) const;
  bool NotedBy(const std::string& url, const std::function<bool(const StagedSave&)>& which) const;

  std::string target;
  std::optional<ObjectInfo> marker;
  std::vector<ObjectInfo> files;   // Without those below.
  std::vector<ObjectInfo> staged;  // What belongs to the saves.
  std::vector<StagedSave> saves;
  // The empty objects by which a console or TensorFlow shows directories.
  std::vector<std::string> folders;
  // The names of the files that saves have placed, and of other programs'. They are set only where
  // there is a flag and no marker, and no removal accounts for all files.
  std::vector<std::string> placed;
  std::vector<std::string> foreign;
  // The files that others have written since an unfinished removal began, sorted. The store's clock
  // cannot tell those of its first two seconds.
  std::vector<ObjectInfo> later;
  bool vacant = false;  // A transaction decides this.
};

// The prefixes within `target` at which other checkpoints lie or are being saved, by these files.
std::set<std::string> NestedTargets(ObjectStore& store, const std::string& target,
                                    std::span<const ObjectInfo> files);
bool LiesIn(const std::set<std::string>& prefixes, const ObjectInfo& file);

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

// Settles under a lease of its own, and then drops the copies.
void FinishCommit(ObjectStore& store, const std::string& target, std::chrono::milliseconds lease);

// Puts a void marker in place of the one that was seen, unless that has changed.
void VoidMarker(ObjectStore& store, const Survey& survey);

// Removes a save that is not committed and cannot be, with its data files, except those that
// `spared` has too: a second try to copy a step uses the same names as the first.
void RemoveSave(ObjectStore& store, const StagedSave& save, const StagedSave* spared,
                bool keep_flags = false);

// Takes checkpoints away in order, each in one step, and then removes their files. Nobody may be
// saving to them.
void RemovePrefixes(ObjectStore& store, std::span<const std::string> targets);

// Removes what dead saves and removals have left at `directory` and at the prefixes directly in it,
// and finishes their commits. One is dead if it has been silent for `lease`.
std::vector<Leftover> SweepPrefixes(ObjectStore& store, const std::string& directory,
                                    std::chrono::milliseconds lease, bool dry_run);

// Sweeps for the new writer of a run, who also ends each fenced save to a step, dead or not.
// `objects` are all those below the directory. Throws only if such a save may still commit.
void TakeOverRun(ObjectStore& store, const std::string& directory,
                 std::span<const ObjectInfo> objects);

// Sweeps the prefix of a fenced save that has failed.
void SweepAfterFailure(ObjectStore& store, const std::string& target);

}  // namespace tensorkeep
