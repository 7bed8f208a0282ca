#pragma once

#include "commit/transaction.h"
#include "format/layout.h"
#include "storage/object_store.h"

// A store cannot rename, so a directory is built where it will stand. Files in a directory `d` have
// names that no other save uses, and go straight to their place. The others have fixed names, and
// are staged first unless the target is empty. The marker's writer says whose staged files count;
// docs/object-stores.md has the whole protocol.
namespace tensorkeep {

// The names that one save uses inside its target: `.tensorkeep-<random>.<role>`.
struct StoreScratch {
  // The save that a URL belongs to, if any.
  static std::optional<StoreScratch> Of(std::string_view url);

  // Leased for as long as the save lives.
  std::string lock() const { return Name(".lock"); }
  // What it writes to. For a file that goes straight to its place, this holds an empty note.
  std::string directory() const { return Name(".new"); }
  // While there is no marker, `early` says that the files which saves have given fixed names are no
  // checkpoint yet, and `gone` that the files from before it are none any more.
  std::string early() const { return Name(".early"); }
  std::string gone() const { return Name(".gone"); }

  // The marker's writer is the id. This is that of the other files with fixed names.
  std::string copier() const { return id + std::string(kCopierSuffix); }
  static constexpr std::string_view kCopierSuffix = ".copy";

  bool is_fenced() const { return IsFencedId(id); }

  std::string Name(std::string_view role) const;

  std::string target;
  std::string id;
};

std::optional<ObjectInfo> MarkerOf(ObjectStore& store, const std::string& target);

// Two copies of one step have markers with the same ETag.
inline bool IsSameMarker(const std::optional<ObjectInfo>& a, const std::optional<ObjectInfo>& b) {
  return a && b ? a->etag == b->etag && a->writer == b->writer : !a && !b;
}

// A void marker commits nothing. While it stands, the marker of a save that is being undone cannot.
inline constexpr std::string_view kVoidWriter = "void";
inline bool IsVoid(const std::optional<ObjectInfo>& marker) {
  return marker && marker->writer == kVoidWriter;
}

// Whether an object is a file that a save has copied to its fixed name.
inline bool IsPlacedCopy(const ObjectInfo& object) {
  return object.writer.ends_with(StoreScratch::kCopierSuffix);
}

// Whether it lies in a directory `d` and has a RandomId in its name.
bool HasUniqueName(std::string_view url);

// Whether a listing shows the scratch of any save or removal.
bool HasScratch(std::span<const ObjectInfo> objects);

// The object that holds the contents of a file.
std::string ObjectOf(const std::string& path);

// What one save has in the store, as one listing found it.
struct StagedSave {
  bool IsLive(std::chrono::milliseconds lease) const { return lock_age && *lock_age <= lease; }
  bool hides() const { return early || gone; }

  StoreScratch names;
  std::optional<std::chrono::milliseconds> lock_age;
  bool early = false;
  bool gone = false;
  bool sealed = false;                 // Whether its own copy of the marker is there.
  std::vector<std::string> documents;  // The other staged files, relative to the target.
  std::vector<std::string> data;       // The URLs that it has notes for, sorted.
  std::vector<std::string> staged;     // The URLs of all in its directory.
};

std::vector<StagedSave> FindStagedSaves(ObjectStore& store, const std::string& target);

// Whether another save to its target may have data files of the same names as this one: two saves
// of a step inherit the same files, and two copies of it have the same.
bool MayShareData(ObjectStore& store, const StoreScratch& save);

// FindStagedSaves, from a listing that covers them.
std::vector<StagedSave> StagedSavesAmong(std::span<const ObjectInfo> objects,
                                         const std::string& target);

// Null if there is none.
const StagedSave* SaveWithId(const std::vector<StagedSave>& saves, std::string_view id);

}  // namespace tensorkeep
