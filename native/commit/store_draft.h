#pragma once

#include <map>

#include "base/mutex.h"
#include "storage/object_store.h"
#include "storage/source.h"

namespace tensorkeep {

// A Draft keeps the small files of one save to a store in memory, so that the commit can send them
// all at once, and straight to their places. Thread-safe.
class Draft : public std::enable_shared_from_this<Draft> {
 public:
  using Files = std::map<std::string, std::string>;  // The contents, by path in the directory.

  Draft(ObjectStore& store, std::string directory, bool is_fenced)
      : store_(store), directory_(std::move(directory)), is_fenced_(is_fenced) {}

  // Like CreateObject, which takes over once the file is too large to keep.
  std::unique_ptr<File> Create(const std::string& path);

  // Uploads a file if it is kept here, for a caller that is about to look for it in the store.
  void Send(const std::string& path);

  // False if the file is not kept here.
  bool Remove(const std::string& path);

  // Gives up the files. Any that are closed later go to the store.
  Files Close();

 private:
  class DraftFile;

  // Takes the contents, unless the file has to be in the store before the commit.
  bool TryToKeep(const std::string& path, std::string& contents);
  std::unique_ptr<File> StartUpload(const std::string& path);

  ObjectStore& store_;
  const std::string directory_;
  const bool is_fenced_;
  Mutex mutex_;
  Files files_ GUARDED_BY(mutex_);
  size_t bytes_ GUARDED_BY(mutex_) = 0;
  bool is_closed_ GUARDED_BY(mutex_) = false;
};

// Drafts lists the drafts of one repository's transactions. Thread-safe.
class Drafts {
 public:
  explicit Drafts(ObjectStore& store) : store_(store) {}

  std::shared_ptr<Draft> Add(const std::string& directory, bool is_fenced);

  // The draft whose directory a path lies in, or null.
  std::shared_ptr<Draft> Find(const std::string& path);

 private:
  ObjectStore& store_;
  Mutex mutex_;
  std::map<std::string, std::weak_ptr<Draft>> drafts_ GUARDED_BY(mutex_);
};

}  // namespace tensorkeep
