#include "commit/disk_transaction.h"

#include "base/error.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// Each retry means that another process changed the same path in the last few microseconds.
constexpr int kPlacingAttempts = 100;

}  // namespace

DiskTransaction::DiskTransaction(Storage& storage, std::string path, Options options)
    : storage_(storage), path_(std::move(path)), options_(options) {}

void DiskTransaction::Resolve() {
  MakeDirectories(storage_, ParentOf(path_));
  target_ = storage_.RealPath(path_);
  if (target_.empty()) throw SystemError(ENOENT, "find the directory of", path_);
}

void DiskTransaction::Begin() {
  Resolve();
  if (!options_.sole_writer) {
    if (!HoldsSeal(storage_, target_)) PutBackDisplaced(storage_, target_);
    SweepBeside(storage_, target_);
  }
  CheckTarget();
  // A sweep by someone else can take the lock between the file's creation and our own attempt.
  for (int attempt = 0; !lock_; ++attempt) {
    if (attempt == kPlacingAttempts) throw SystemError(EWOULDBLOCK, "lock a file beside", target_);
    scratch_ = DiskScratch::For(target_);
    lock_ = storage_.TryLock(scratch_->lock());
    directory_ = scratch_->fresh();
  }
  const FileInfo replaced = storage_.Stat(target_);
  storage_.MakeDirectory(directory_, replaced.exists() ? replaced.permissions | 0700 : 0777);
  directory_id_ = storage_.Stat(directory_).id;
}

bool DiskTransaction::CheckTarget() const {
  for (;;) {
    const FileInfo info = storage_.Stat(target_);
    if (!info.exists()) return false;
    if (info.kind != FileInfo::Kind::kDirectory) {
      throw Error(Code::kAlreadyExists,
                  Concat(target_, " exists and is not a directory; choose another path"));
    }
    const std::vector<std::string> names = storage_.List(target_);
    // Another save may have replaced the directory and begun to empty it while it was listed.
    if (storage_.Stat(target_).id != info.id) continue;
    if (names.empty()) return false;
    CheckMayReplace(target_, names, options_.overwrite);
    return true;
  }
}

bool DiskTransaction::TryToPlace(const DiskScratch& scratch) {
  const bool occupied = CheckTarget();
  // Filling the gap of another save's swap would leave two checkpoints that claim the path.
  if (!occupied && !options_.sole_writer && PutBackDisplaced(storage_, target_)) return false;
  unsettled_ = true;
  if (!occupied) return storage_.Rename(directory_, target_);
  const Storage::Exchanged exchanged = storage_.Exchange(directory_, target_);
  if (exchanged != Storage::Exchanged::kUnsupported) return exchanged == Storage::Exchanged::kDone;

  // Two renames. Between them, readers and the next save know the displaced checkpoint by the
  // new one that lies beside it, so that name has to be durable first.
  storage_.SyncDirectory(ParentOf(target_));
  scratch.Discard(storage_, scratch.displaced());  // From an attempt that another save overtook.
  return storage_.Rename(target_, scratch.displaced()) && storage_.Rename(directory_, target_);
}

void DiskTransaction::Commit() {
  if (!scratch_) throw Error(Code::kInvalidArgument, "Commit without Begin");
  const DiskScratch& scratch = *scratch_;
  try {
    int attempt = 0;
    do {
      if (storage_.Stat(directory_).id != directory_id_) {
        throw Error(Code::kIo, Concat(directory_, " was removed while it was being written"),
                    ENOENT);
      }
      if (++attempt > kPlacingAttempts) throw SystemError(EBUSY, "replace", target_);
    } while (!TryToPlace(scratch));
    storage_.SyncDirectory(ParentOf(target_));
    unsettled_ = false;
  } catch (...) {
    if (unsettled_) Undo(scratch);
    throw;
  }
}

void DiskTransaction::Undo(const DiskScratch& scratch) {
  try {
    if (storage_.Stat(target_).id == directory_id_) {
      if (storage_.Stat(directory_).exists()) {
        storage_.Exchange(directory_, target_);
      } else {
        storage_.Rename(target_, directory_);
      }
    }
    // If someone has put other files at the path, the displaced checkpoint has to stay aside.
    if (!storage_.Rename(scratch.displaced(), target_) && scratch.IsMidSwap(storage_) &&
        !HoldsSeal(storage_, target_)) {
      return;
    }
    storage_.SyncDirectory(ParentOf(target_));
    unsettled_ = false;
  } catch (const Error&) {
    return;  // Both checkpoints are whole and stay; the first failure is the one to report.
  }
}

void DiskTransaction::End() noexcept {
  try {
    if (scratch_ && !unsettled_) {
      scratch_->Discard(storage_, scratch_->fresh());
      scratch_->Discard(storage_, scratch_->displaced());
      storage_.Remove(scratch_->lock(), FileInfo::Kind::kOther);
    }
  } catch (const std::exception&) {
    scratch_.reset();  // Unlocked, so the next save removes it.
  }
  lock_.reset();
}

}  // namespace tensorkeep
