#include "commit/repository.h"

#include <algorithm>

#include "base/error.h"
#include "commit/object_file.h"
#include "commit/store_upkeep.h"
#include "storage/files.h"
#include "storage/lease.h"

namespace tensorkeep {
namespace {

bool IsBucket(std::string_view url) { return std::ranges::count(url, '/') <= 2; }

uint64_t HashOf(const std::string& text) { return std::hash<std::string>()(text); }

class StoreRepository : public Repository, private Sink {
 public:
  explicit StoreRepository(ObjectStore& store) : store_(store) {}

  std::unique_ptr<File> Open(const std::string& path, Caching caching) override {
    return IsBucket(path) ? nullptr : OpenObject(store_, ObjectOf(path), caching);
  }

  FileInfo Stat(const std::string& path) override {
    std::optional<Error> refusal;
    try {
      if (const auto object = IsBucket(path) ? std::nullopt : store_.Head(ObjectOf(path)))
        return {FileInfo::Kind::kOther, 0666, HashOf(object->etag), 0, object->size};
    } catch (const Error& error) {
      if (error.code() != Code::kIo) throw;
      refusal = error;  // Access to a directory may be limited to what lies below it.
    }
    const auto any = [](const ObjectInfo&) { return true; };
    std::vector<ObjectInfo> objects = ListObjects(store_, path + "/", true, any);
    // A store with real directories, such as SeaweedFS, lists them after their last object is gone.
    const auto is_prefix = [](const ObjectInfo& object) { return object.url.ends_with('/'); };
    if (!objects.empty() && std::ranges::all_of(objects, is_prefix) &&
        ListObjects(store_, path + "/", false, any).empty()) {
      objects.clear();
    }
    if (objects.empty() && refusal) throw Error(*refusal);
    if (objects.empty() && !IsBucket(path)) return {};
    // It is another directory once a save has changed what a reader finds in it.
    std::string state;
    for (const ObjectInfo& object : objects) {
      if (!StoreScratch::Of(object.url) || StoreScratch::Of(path))
        state += object.url + object.etag;
    }
    return {FileInfo::Kind::kDirectory, 0777, HashOf(state)};
  }

  Location Locate(const std::string& path) override {
    const std::string place = FollowMarkers(path);
    return {place, place.empty() ? FileInfo() : Stat(place)};
  }

  std::vector<std::string> List(const std::string& directory) override {
    std::vector<std::string> names;
    for (const ObjectInfo& object : ListObjects(store_, directory + "/", true)) {
      std::string_view rest = std::string_view(object.url).substr(directory.size() + 1);
      const std::string name(TakeUntil(rest, '/'));
      // Consoles make an empty object for a folder. A save's scratch would look like an item.
      if (!name.empty() && !StoreScratch::Of("/" + name)) names.push_back(name);
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  Sink& sink() override { return *this; }

  std::unique_ptr<Transaction> NewTransaction(std::string path,
                                              Transaction::Options options) override {
    return NewStoreTransaction(*this, store_, std::move(path), options);
  }

  std::vector<Leftover> Sweep(const std::string& directory, bool dry_run) override {
    return SweepPrefixes(store_, directory, store_.lease(), dry_run);
  }

  std::unique_ptr<FileLock> LockRun(const std::string& lock_file) override {
    std::unique_ptr<FileLock> lock = Lease::TryToTake(store_, lock_file);
    try {
      // A dead writer's saves were last renewed at about the time of its lock, which has lapsed.
      if (lock) SweepPrefixes(store_, ParentOf(lock_file), store_.lease() / 2, false);
    } catch (const Error&) {
      return lock;  // What stays is in nobody's way.
    }
    return lock;
  }

  bool IsRunLocked(const std::string& lock_file) override {
    return Lease::IsHeld(store_, lock_file);
  }

  std::vector<std::string> ListRun(const std::string& directory) override {
    return List(directory);
  }

  // The files of a step that is being committed or removed come and go one by one.
  StepFiles ReadStep(const std::string& path) override {
    for (std::string place = FollowMarkers(path); !place.empty();) {
      StepFiles step = ReadAnsweredStep(place);
      if (!step.damage && !step.loss && !step.step_text.empty()) return step;
      const std::string before = std::exchange(place, FollowMarkers(path));
      if (place != before) continue;
      if (step.names.empty()) return step;
      // It can also have been absent, then begun and committed while it was read.
      return Stat(place).exists() ? ReadAnsweredStep(place) : StepFiles();
    }
    return {};
  }

  bool HoldsStep(const std::string& path) override {
    if (store_.Head(JoinPath(path, kSealFile))) return true;
    return store_.Head(JoinPath(path, kOrbaxStepFile)) && !FollowMarkers(path).empty();
  }

  void RemoveStep(const std::string& path, const LastLook& /*last_look*/) override {
    RemovePrefix(store_, path);
  }

 private:
  size_t write_buffer_bytes(uint64_t most_bytes) const override { return PartBytesFor(most_bytes); }

  std::unique_ptr<File> Create(const std::string& path, Caching /*caching*/) override {
    if (!StoreScratch::Of(path) && store_.Head(path)) throw SystemError(EEXIST, "create", path);
    return CreateObject(store_, path);
  }

  std::unique_ptr<File> CreateForRandomWrites(const std::string& path,
                                              const std::string& spool_directory) override {
    return SpoolInFrontOf(Create(path, Caching::kCached), spool_directory);
  }

  void MakeSubdirectory(const std::string& /*path*/) override {}
  void SyncDirectory(const std::string& /*path*/) override {}
  bool Link(const std::string& /*from*/, const std::string& /*to*/) override { return false; }

  bool copies_remotely() const override { return true; }
  bool CopyRemotely(const std::string& from, uint64_t size, const std::string& to) override {
    return CopyToObject(store_, from, size, to);
  }

  void Remove(const std::string& path, FileInfo::Kind kind) override {
    if (kind == FileInfo::Kind::kDirectory) return;
    if (ObjectOf(path) != path) store_.Delete(ObjectOf(path), "");
    store_.Delete(path, "");
  }

  // A store that does not answer says nothing about the step, so that is no damage.
  StepFiles ReadAnsweredStep(const std::string& place) {
    StepFiles step = ReadStepFiles(*this, place);
    if (step.damage && (step.damage->code() == Code::kIo || step.damage->code() == Code::kTimeout))
      throw Error(*step.damage);
    return step;
  }

  // The prefix of the files that the path's marker vouches for, or "" if those are uncommitted.
  std::string FollowMarkers(const std::string& path) {
    const std::optional<ObjectInfo> marker = store_.Head(JoinPath(path, kSealFile));
    const bool is_item = marker && marker->writer.ends_with(StoreScratch::kCopierSuffix);
    if (marker && !is_item) return Follow(path, marker);
    if (!marker && Follow(path, marker).empty()) return "";
    if (IsBucket(path)) return path;
    // The item of a step goes by the step's marker.
    try {
      const std::string parent = ParentOf(path);
      const std::string step = Follow(parent, store_.Head(JoinPath(parent, kSealFile)));
      if (step.empty()) return "";
      const std::string item = JoinPath(step, NameOf(path));
      // What else lies in the step is no part of its save.
      return is_item || step == parent || Stat(item).exists() ? item : path;
    } catch (const Error& error) {
      if (is_item || error.code() != Code::kIo) throw;
      return path;  // It is probably no item, and access may well end at the path.
    }
  }

  std::string Follow(const std::string& path, const std::optional<ObjectInfo>& marker) {
    if (marker && marker->writer.empty()) return path;  // Another program has put it there.
    const std::vector<StagedSave> saves = FindStagedSaves(store_, path);
    if (!marker) return std::ranges::any_of(saves, &StagedSave::hides) ? "" : path;
    const StagedSave* const save = SaveWithId(saves, marker->writer);
    return save != nullptr && save->sealed ? save->names.directory() : path;
  }

  ObjectStore& store_;
};

}  // namespace

std::unique_ptr<Repository> NewStoreRepository(ObjectStore& store) {
  return std::make_unique<StoreRepository>(store);
}

}  // namespace tensorkeep
