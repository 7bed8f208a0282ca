#include "commit/repository.h"

#include <utility>

#include "base/error.h"
#include "commit/store_upkeep.h"
#include "storage/files.h"
#include "storage/lease.h"

namespace tensorkeep {
namespace {

// Uploads the file into a scratch beside its path, and commits by one conditional copy. The scratch
// has a lease like a save's, so the same sweep clears up after it.
class StoreFileTransaction : public Transaction {
 public:
  StoreFileTransaction(Source& source, ObjectStore& store, std::string path, Options options)
      : source_(source),
        store_(store),
        target_(std::move(path)),
        names_{target_ + ".partial", NewSaveId(false)},
        directory_(names_.directory()),
        options_(std::move(options)) {}

  const std::string& Target() override { return target_; }
  const std::string& directory() const override { return directory_; }

  void Begin() override {
    CheckTarget();
    if (!SweepPrefixes(store_, names_.target, store_.lease(), false).empty() &&
        FindStagedSaves(store_, names_.target).empty()) {
      store_.AbortUploads(target_);  // A dead writer's copy, since no writer lives.
    }
    lease_ = Lease::Create(store_, names_.lock());
  }

  void Commit() override {
    const std::string file = JoinPath(directory_, options_.artifact->file_name);
    for (int attempt = 0; attempt < kCommitAttempts; ++attempt) {
      if (!store_.Head(file))
        throw Error(Code::kIo, Concat(file, " was removed while it was being written"));
      const std::string replaced = CheckTarget();
      if (options_.fence) options_.fence();
      // A copy that was sent again for lack of an answer fails on its own first effect.
      if (CopyObject(store_, file, target_, {names_.id, replaced}) ||
          HeadOrEmpty(store_, target_).writer == names_.id) {
        return;
      }
    }
    throw SystemError(EBUSY, "replace", target_);
  }

  void End() noexcept override {
    if (!lease_) return;
    try {
      std::exchange(lease_, nullptr)->Stop();
      const std::vector<StagedSave> saves = FindStagedSaves(store_, names_.target);
      if (const StagedSave* own = SaveWithId(saves, names_.id)) RemoveSave(store_, *own, nullptr);
    } catch (const std::exception&) {
      return;  // A later export or sweep removes the rest.
    }
  }

 private:
  // The ETag of the object to replace, or "". Throws if the path may not be taken.
  std::string CheckTarget() const {
    const std::optional<ObjectInfo> found = store_.Head(target_);
    if (found) {
      options_.artifact->check_may_replace(source_, target_, {}, options_.overwrite);
    } else if (source_.Stat(target_).exists()) {
      throw Taken(target_, "is a directory; give the path of a file");
    }
    return found ? found->etag : "";
  }

  Source& source_;
  ObjectStore& store_;
  const std::string target_;
  const StoreScratch names_;
  const std::string directory_;
  const Options options_;
  std::unique_ptr<Lease> lease_;
};

}  // namespace

std::unique_ptr<Transaction> NewStoreFileTransaction(Source& source, ObjectStore& store,
                                                     std::string path,
                                                     Transaction::Options options) {
  return std::make_unique<StoreFileTransaction>(source, store, std::move(path), std::move(options));
}

}  // namespace tensorkeep
