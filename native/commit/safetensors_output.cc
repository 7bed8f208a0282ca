#include "commit/safetensors_output.h"

#include <algorithm>

#include "base/error.h"
#include "commit/transaction.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr int kLockAttempts = 100;

std::string Resolve(Storage& storage, const std::string& path) {
  MakeDirectories(storage, ParentOf(path));
  std::string target = storage.RealPath(path);
  if (target.empty()) throw SystemError(ENOENT, "find the directory of", path);
  return target;
}

// It starts with a length of less than 4 GiB, and a JSON object.
bool IsSafetensors(Storage& storage, const std::string& path) {
  const std::unique_ptr<File> file = storage.Open(path, Caching::kCached);
  std::string head(9, ' ');
  if (file) ReadAll(*file, 0, AsMutableBytes(head));
  return head.ends_with(std::string_view("\0\0\0\0{", 5));
}

bool MayBeLostWithShards(std::string_view name) {
  return (name.starts_with("model-") && name.ends_with(".safetensors")) ||
         name == "model.safetensors.index.json" || name == ".DS_Store";
}

}  // namespace

SafetensorsOutput::SafetensorsOutput(Storage& storage, const std::string& path, Options options)
    : storage_(storage),
      options_(options),
      target_(Resolve(storage, path)),
      scratch_(DiskScratch::For(target_)) {
  if (!storage_.Stat(target_).exists()) PutBackDisplaced(storage_, target_);
  SweepBeside(storage_, target_);
  CheckTarget();
  // A sweep by someone else can take the lock between the file's creation and our own attempt.
  for (int attempt = 0; !lock_; ++attempt) {
    if (attempt == kLockAttempts) throw SystemError(EWOULDBLOCK, "lock a file beside", target_);
    scratch_ = DiskScratch::For(target_);
    lock_ = storage_.TryLock(scratch_.lock());
  }
}

bool SafetensorsOutput::CheckTarget() const {
  const FileInfo info = storage_.Stat(target_);
  if (!info.exists()) return false;
  if ((info.kind == FileInfo::Kind::kDirectory) != options_.is_directory) {
    throw Taken(target_, options_.is_directory
                             ? "is a file, and shards need a directory; choose another path"
                             : "is a directory; give the path of a file");
  }
  if (options_.is_directory) {
    const std::vector<std::string> names = storage_.List(target_);
    if (names.empty()) return false;
    const auto other = std::ranges::find_if_not(names, MayBeLostWithShards);
    if (other != names.end()) {
      throw Taken(target_, Concat("holds \"", *other, "\", which is no shard and would be lost; ",
                                  "choose a new or empty directory"));
    }
  } else if (!IsSafetensors(storage_, target_)) {
    throw Taken(target_, "is no safetensors file, so it is never replaced; choose another path");
  }
  if (options_.overwrite) return true;
  throw Taken(target_, "already holds tensors; pass { overwrite: true } to replace it");
}

std::shared_ptr<File> SafetensorsOutput::AddFile(const std::string& name, Bytes header) {
  if (files_.empty()) {
    const FileInfo replaced = storage_.Stat(target_);
    const bool inherits = replaced.kind == FileInfo::Kind::kDirectory;
    storage_.MakeDirectory(scratch_.fresh(), inherits ? replaced.permissions | 0700 : 0777);
  }
  last_path_ = JoinPath(scratch_.fresh(), name);
  files_.push_back(storage_.Create(last_path_, Caching::kCached));
  WriteAll(*files_.back(), 0, header);
  return files_.back();
}

bool SafetensorsOutput::PlaceFile() {
  // Unlike a rename, a link cannot replace what someone else has put there just now.
  if (!options_.overwrite && storage_.Link(last_path_, target_)) return true;
  CheckTarget();
  return storage_.Rename(last_path_, target_);
}

bool SafetensorsOutput::PlaceDirectory() {
  storage_.SyncDirectory(scratch_.fresh());
  if (!CheckTarget()) return storage_.Rename(scratch_.fresh(), target_);
  unsettled_ = true;
  const Storage::Exchanged exchanged = storage_.Exchange(scratch_.fresh(), target_);
  if (exchanged != Storage::Exchanged::kUnsupported) return exchanged == Storage::Exchanged::kDone;
  // Two renames. If the second never comes, the next export knows the old shards by the new ones
  // beside them, and puts them back.
  storage_.SyncDirectory(ParentOf(target_));
  return storage_.Rename(target_, scratch_.displaced()) &&
         storage_.Rename(scratch_.fresh(), target_);
}

void SafetensorsOutput::Commit() {
  for (const std::shared_ptr<File>& file : files_) file->SyncAndClose();
  if (!(options_.is_directory ? PlaceDirectory() : PlaceFile()))
    throw Taken(target_, "was changed by someone else meanwhile; try again");
  storage_.SyncDirectory(ParentOf(target_));
  unsettled_ = false;
}

void SafetensorsOutput::End() noexcept {
  files_.clear();
  try {
    if (lock_ && unsettled_ && scratch_.IsMidSwap(storage_))
      storage_.Rename(scratch_.displaced(), target_);
    if (lock_ && !unsettled_) {
      scratch_.Discard(storage_, scratch_.fresh());
      scratch_.Discard(storage_, scratch_.displaced());
      storage_.Remove(scratch_.lock(), FileInfo::Kind::kOther);
    }
  } catch (const std::exception&) {
    unsettled_ = true;  // Unlocked, so the next sweep removes it.
  }
  lock_.reset();
}

}  // namespace tensorkeep
