#include "commit/repository.h"

#include <algorithm>

#include "base/error.h"
#include "commit/object_file.h"
#include "commit/store_draft.h"
#include "commit/store_index.h"
#include "commit/store_listing.h"
#include "commit/store_upkeep.h"
#include "storage/files.h"
#include "storage/lease.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

bool IsBucket(std::string_view url) { return std::ranges::count(url, '/') <= 2; }

uint64_t HashOf(const std::string& text) { return std::hash<std::string>()(text); }

// It is another directory once a save has changed what a reader finds in it.
FileInfo DirectoryInfo(const std::string& path, std::span<const ObjectInfo> objects) {
  std::string state;
  for (const ObjectInfo& object : objects) {
    if (!StoreScratch::Of(object.url) || StoreScratch::Of(path)) state += object.url + object.etag;
  }
  return {FileInfo::Kind::kDirectory, 0777, HashOf(state)};
}

class StoreRepository : public Repository, private Sink {
 public:
  explicit StoreRepository(ObjectStore& store) : store_(store), drafts_(store) {}

  std::unique_ptr<File> Open(const std::string& path, Caching caching) override {
    SendIfDrafted(path);
    return IsBucket(path) ? nullptr : OpenObject(store_, ObjectOf(path), caching);
  }

  FileInfo Stat(const std::string& path) override {
    SendIfDrafted(path);
    std::optional<ObjectInfo> found;
    // Access to a directory may be limited to what lies below it.
    const std::optional<Error> refusal =
        IsBucket(path) ? std::nullopt : RefusalOf([&] { found = store_.Head(ObjectOf(path)); });
    if (found) return {FileInfo::Kind::kOther, 0666, HashOf(found->etag), 0, found->size};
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
    return DirectoryInfo(path, objects);
  }

  Location Locate(const std::string& path) override {
    std::optional<ObjectInfo> marker;
    if (const std::optional<FileInfo> info = LocateAtRest(path, marker)) return {path, *info};
    const std::string place = FollowMarkers(path, marker);
    return {place, place.empty() ? FileInfo() : Stat(place)};
  }

  std::vector<std::string> List(const std::string& directory) override {
    return NamesAmong(ListObjects(store_, directory + "/", true), directory);
  }

  Sink& sink() override { return *this; }

  std::unique_ptr<Transaction> NewTransaction(std::string path,
                                              Transaction::Options options) override {
    return NewStoreTransaction(*this, store_, std::move(path), std::move(options), &drafts_);
  }

  std::vector<Leftover> Sweep(const std::string& directory, bool dry_run) override {
    return SweepPrefixes(store_, directory, store_.lease(), dry_run);
  }

  std::unique_ptr<FileLock> LockRun(const std::string& lock_file) override {
    std::unique_ptr<FileLock> lock = Lease::TryToTake(LeaseRecord::In(store_, lock_file));
    if (!lock) return nullptr;
    try {
      const std::string directory = ParentOf(lock_file);
      const std::vector<ObjectInfo> objects = ListObjects(store_, directory + "/", false);
      TakeOverRun(store_, directory, objects);
      // The index only spares requests.
      FirstFailure().Catch([&] { UpdateStepIndex(*this, store_, directory, objects); });
    } catch (const Error&) {
      FirstFailure().Catch([&] { lock->Release(); });  // Or it lapses.
      throw;
    }
    return lock;
  }

  bool IsRunLocked(const std::string& lock_file) override {
    return Lease::IsHeld(*LeaseRecord::In(store_, lock_file));
  }

  std::vector<std::string> ListRun(const std::string& directory) override {
    return List(directory);
  }

  // The files of a step that is being committed or removed come and go one by one. So what was read
  // counts only if the marker was the same before and after.
  StepFiles ReadStep(const std::string& path) override {
    if (std::optional<StepFiles> step = IsLocal(path) ? std::nullopt : ReadStepAtRest(store_, path))
      return std::move(*step);
    for (std::optional<ObjectInfo> marker = MarkerOf(store_, path);;) {
      const std::string place = FollowMarkers(path, marker);
      if (place.empty()) return {};
      StepFiles step = ReadAnsweredStep(place);
      if (!marker && step.names.empty() && place == path) return step;
      const bool is_whole = step.is_sealed && !step.damage && !step.loss;
      const bool is_committed = marker && (is_whole || marker->writer.empty());
      const bool is_remains = !is_committed && place == path && HoldsOnlyRemains(path);
      const std::optional<ObjectInfo> before = std::exchange(marker, MarkerOf(store_, path));
      if (!IsSameMarker(before, marker)) continue;
      if (is_remains) return {};
      if (is_committed || FollowMarkers(path, marker) == place) return step;
    }
  }

  std::vector<StepFiles> ReadSteps(const std::string& directory,
                                   std::span<const std::string> paths) override {
    return ReadIndexedSteps(*this, store_, directory, paths);
  }

  void IndexRun(const std::string& directory, size_t steps) override {
    UpdateStepIndex(*this, store_, directory, ListForIndex(store_, directory, steps));
  }

  bool HoldsStep(const std::string& path) override {
    if (const std::optional<ObjectInfo> marker = MarkerOf(store_, path)) return !IsVoid(marker);
    const std::optional<ObjectInfo> metadata = store_.Head(JoinPath(path, kOrbaxStepFile));
    return metadata && !IsPlacedCopy(*metadata) && !FollowMarkers(path, std::nullopt).empty();
  }

  void RemoveSteps(std::span<const std::string> paths, const LastLook& /*last_look*/) override {
    RemovePrefixes(store_, paths);
  }

  void ReplaceFile(const std::string& path, Bytes bytes, bool /*durable*/) override {
    store_.Put(path, bytes, {});
  }

 private:
  size_t write_buffer_bytes(uint64_t most_bytes) const override { return PartBytesFor(most_bytes); }

  std::unique_ptr<File> Create(const std::string& path, Caching /*caching*/) override {
    if (!StoreScratch::Of(path) && store_.Head(path)) throw SystemError(EEXIST, "create", path);
    const std::shared_ptr<Draft> draft = drafts_.Find(path);
    return draft ? draft->Create(path) : CreateObject(store_, path);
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
    if (const std::shared_ptr<Draft> draft = drafts_.Find(path); draft && draft->Remove(path))
      return;
    if (ObjectOf(path) != path) store_.Delete(ObjectOf(path), "");
    store_.Delete(path, "");
  }

  void SendIfDrafted(const std::string& path) {
    if (const std::shared_ptr<Draft> draft = drafts_.Find(path)) draft->Send(path);
  }

  // Finds a committed checkpoint that no save is at work on in one round trip, and an item of such
  // a step in two. Nothing for anything else. It reads the marker in either case.
  std::optional<FileInfo> LocateAtRest(const std::string& path, std::optional<ObjectInfo>& marker) {
    const auto read_marker = [&] { marker = MarkerOf(store_, path); };
    if (IsBucket(path) || IsLocal(path)) {
      read_marker();
      return std::nullopt;
    }
    ObjectStore::Page page;
    bool is_object = false;
    // Access may be limited, so the long way decides what a failure of the others means.
    AllAtOnce({read_marker, [&] { RefusalOf([&] { page = store_.List(path + "/", true, ""); }); },
               [&] { RefusalOf([&] { is_object = store_.Head(path).has_value(); }); }});
    const auto is_marker = [&](const ObjectInfo& object) {
      return object.url == marker->url && object.etag == marker->etag;
    };
    if (!marker || IsVoid(marker) || is_object || !page.next.empty() || HasScratch(page.objects) ||
        std::ranges::none_of(page.objects, is_marker)) {
      return std::nullopt;
    }
    if (IsPlacedCopy(*marker)) {
      Survey step{ParentOf(path)};
      AllAtOnce({[&] { step.marker = MarkerOf(store_, step.target); },
                 [&] { step.saves = FindStagedSaves(store_, step.target); }});
      if (!step.has_commit() || !step.saves.empty()) return std::nullopt;
    }
    return DirectoryInfo(path, page.objects);
  }

  // A store that does not answer says nothing about the step, so that is no damage.
  StepFiles ReadAnsweredStep(const std::string& place) {
    StepFiles step = ReadStepFiles(*this, place);
    if (step.damage && (step.damage->code() == Code::kIo || step.damage->code() == Code::kTimeout))
      throw Error(*step.damage);
    return step;
  }

  // The path may be any directory, so the listing stops soon after the data files.
  Survey SurveyStart(const std::string& path) {
    constexpr size_t kEnough = 1000;
    size_t seen = 0;
    return Survey::Of(store_, path, [&](const ObjectInfo& object) {
      return !HasUniqueName(object.url) && !StoreScratch::Of(object.url) && ++seen >= kEnough;
    });
  }

  bool HoldsOnlyRemains(const std::string& path) {
    const Survey survey = SurveyStart(path);
    const auto marks = [](const ObjectInfo& file) { return MarksCheckpoint(NameOf(file.url)); };
    // A first save is under way, and someone has put a file of their own beside its data.
    if (!survey.marker && !survey.saves.empty() && std::ranges::none_of(survey.files, marks))
      return true;
    return survey.HoldsOnlyRemains(store_) && (survey.marker || !LiesInCheckpoint(path));
  }

  bool LiesInCheckpoint(const std::string& path) {
    bool has_marker = false;  // Access may well end at the path.
    if (!IsBucket(path))
      RefusalOf([&] { has_marker = MarkerOf(store_, ParentOf(path)).has_value(); });
    return has_marker;
  }

  // The prefix of the files that the path's marker vouches for, or "" if those are uncommitted.
  std::string FollowMarkers(const std::string& path, const std::optional<ObjectInfo>& marker) {
    const bool is_item = marker && IsPlacedCopy(*marker);
    if (marker && !is_item) return Follow(path, marker);
    if (!marker && Follow(path, marker).empty()) return "";
    if (IsBucket(path)) return path;
    // The item of a step goes by the step's marker.
    try {
      const std::string parent = ParentOf(path);
      const std::string step = Follow(parent, MarkerOf(store_, parent));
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
    if (IsVoid(marker)) return "";
    if (marker && marker->writer.empty()) return path;  // Another program has put it there.
    const std::vector<StagedSave> saves = FindStagedSaves(store_, path);
    if (!marker) {
      if (std::ranges::none_of(saves, &StagedSave::hides)) return path;
      const Survey survey = SurveyStart(path);
      return survey.placed.empty() && !survey.foreign.empty() ? path : "";
    }
    const StagedSave* const save = SaveWithId(saves, marker->writer);
    return save != nullptr && save->sealed ? save->names.directory() : path;
  }

  ObjectStore& store_;
  Drafts drafts_;
};

}  // namespace

std::unique_ptr<Repository> NewStoreRepository(ObjectStore& store) {
  return std::make_unique<StoreRepository>(store);
}

}  // namespace tensorkeep
