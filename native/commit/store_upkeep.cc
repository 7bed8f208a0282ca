#include "commit/store_upkeep.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/random_id.h"
#include "commit/object_file.h"
#include "storage/files.h"
#include "storage/lease.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

// The fixed names that lack a save's files, each with the ETag of what it has, or "".
std::vector<std::pair<std::string, std::string>> Unsettled(ObjectStore& store,
                                                           const StagedSave& save) {
  std::vector<ObjectInfo> found(save.documents.size());
  SeveralAtOnce(found.size(), [&](size_t i) {
    found[i] = HeadOrEmpty(store, JoinPath(save.names.target, save.documents[i]));
  });
  std::vector<std::pair<std::string, std::string>> unsettled;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].writer != save.names.copier())
      unsettled.emplace_back(save.documents[i], found[i].etag);
  }
  return unsettled;
}

void RemoveScratch(ObjectStore& store, const StagedSave& save, bool keep_flags) {
  // First, since readers follow the marker into the directory for as long as this is there.
  const std::string seal = JoinPath(save.names.directory(), kSealFile);
  if (save.sealed) store.Delete(seal, "");
  std::vector<std::string> urls = save.staged;
  std::erase(urls, seal);
  if (save.lock_age) urls.push_back(save.names.lock());
  if (save.early && !keep_flags) urls.push_back(save.names.early());
  if (save.gone && !keep_flags) urls.push_back(save.names.gone());
  DeleteObjects(store, urls);
}

void SortOut(std::vector<ObjectInfo> objects, Survey& survey) {
  for (ObjectInfo& object : objects) {
    if (object.url.ends_with('/')) {
      survey.folders.push_back(std::move(object.url));
      continue;
    }
    const std::optional<StoreScratch> save = StoreScratch::Of(object.url);
    (save && save->target == survey.target ? survey.staged : survey.files)
        .push_back(std::move(object));
  }
}

// Whether a file is no sign of a checkpoint, whoever wrote it.
bool IsLoose(const ObjectInfo& file, const std::string& target) {
  return HasUniqueName(file.url) || file.url == JoinPath(target, kSealFile) ||
         file.url.starts_with(JoinPath(target, kLateMetricsPrefix));
}

// The files that have come since the last removal began, and that no save to the target has placed.
std::vector<ObjectInfo> FindLaterFiles(ObjectStore& store, const Survey& survey) {
  constexpr std::chrono::seconds kRounding(2);
  auto since_removal = std::chrono::milliseconds::max();
  for (const StagedSave& save : survey.saves) {
    if (!save.gone) continue;
    const auto flag = std::ranges::find(survey.staged, save.names.gone(), &ObjectInfo::url);
    if (flag == survey.staged.end()) return {};  // It came after the files were listed.
    since_removal = std::min(since_removal, flag->age);
  }
  std::vector<ObjectInfo> later;
  for (const ObjectInfo& file : survey.files) {
    const bool is_own = HasUniqueName(file.url)
                            ? survey.NotedBy(file.url, [](const StagedSave&) { return true; })
                            : IsLoose(file, survey.target);
    if (!is_own && file.age + kRounding < since_removal) later.push_back(file);
  }
  SeveralAtOnce(later.size(),
                [&](size_t i) { later[i].writer = HeadOrEmpty(store, later[i].url).writer; });
  const std::set<std::string> nested = NestedTargets(store, survey.target, later);
  std::erase_if(
      later, [&](const ObjectInfo& file) { return IsPlacedCopy(file) && !LiesIn(nested, file); });
  std::ranges::sort(later, {}, &ObjectInfo::url);
  return later;
}

// Whether another program has written a checkpoint's metadata since the last removal began.
bool IsUploadedAgain(const Survey& survey) {
  return std::ranges::any_of(survey.later, [](const ObjectInfo& file) {
    return MarksCheckpoint(NameOf(file.url)) && file.writer.empty();
  });
}

// A flag can outlast its process, and another program can upload to the prefix meanwhile.
void FindWriters(ObjectStore& store, Survey& survey) {
  if (survey.removed()) survey.later = FindLaterFiles(store, survey);
  // In place, a file can outlast the record of its writer.
  if (survey.marker || !survey.flagged() || IsLocal(survey.target)) return;
  if (survey.removed() && !IsUploadedAgain(survey)) return;
  std::vector<std::optional<ObjectInfo>> found(survey.files.size());
  SeveralAtOnce(found.size(), [&](size_t i) {
    if (!IsLoose(survey.files[i], survey.target)) found[i] = store.Head(survey.files[i].url);
  });
  for (const std::optional<ObjectInfo>& file : found) {
    if (file) (IsPlacedCopy(*file) ? survey.placed : survey.foreign).push_back(NameOf(file->url));
  }
}

}  // namespace

Survey Survey::Of(ObjectStore& store, const std::string& target,
                  const std::function<bool(const ObjectInfo&)>& enough) {
  Survey survey{target, MarkerOf(store, target)};
  SortOut(ListObjects(store, target + "/", false, enough), survey);
  survey.saves = FindStagedSaves(store, target);
  FindWriters(store, survey);
  return survey;
}

Survey Survey::Listed(ObjectStore& store, const std::string& target,
                      const std::function<bool(const ObjectInfo&)>& enough) {
  Survey survey{target};
  SortOut(ListObjects(store, target + "/", false, enough), survey);
  survey.saves = StagedSavesAmong(survey.staged, target);
  const auto marker =
      std::ranges::find(survey.files, JoinPath(target, kSealFile), &ObjectInfo::url);
  if (marker != survey.files.end()) survey.marker = *marker;
  return survey;
}

Survey Survey::WithoutFiles(ObjectStore& store, const std::string& target) {
  Survey survey{.target = target, .saves = FindStagedSaves(store, target)};
  survey.marker = MarkerOf(store, target);
  return survey;
}

bool Survey::IsCurrent(ObjectStore& store) const {
  return IsSameMarker(MarkerOf(store, target), marker);
}

bool Survey::flagged() const {
  return marker ? IsVoid(marker) : std::ranges::any_of(saves, &StagedSave::hides);
}

bool Survey::removed() const {
  return !has_commit() && foreign.empty() && std::ranges::any_of(saves, &StagedSave::gone);
}

bool Survey::IsLater(const ObjectInfo& file) const {
  return std::ranges::binary_search(later, file.url, {}, &ObjectInfo::url);
}

bool Survey::HoldsOnlyRemains(ObjectStore& store) const {
  if (hidden()) return true;
  if (marker && (marker->writer.empty() || IsPlacedCopy(*marker))) return false;
  if (const StagedSave* save = committed(); save != nullptr && save->sealed) return false;
  const std::string own_copier = marker ? StoreScratch{target, marker->writer}.copier() : "";
  return std::ranges::all_of(files, [&](const ObjectInfo& file) {
    if (IsLoose(file, target)) return true;
    const std::optional<ObjectInfo> now = store.Head(file.url);
    return !now || (IsPlacedCopy(*now) && now->writer != own_copier);
  });
}

bool Survey::NotedBy(const std::string& url,
                     const std::function<bool(const StagedSave&)>& which) const {
  return std::ranges::any_of(saves, [&](const StagedSave& save) {
    return which(save) && std::ranges::binary_search(save.data, url);
  });
}

std::set<std::string> NestedTargets(ObjectStore& store, const std::string& target,
                                    std::span<const ObjectInfo> files) {
  std::set<std::string> nested;
  for (const ObjectInfo& file : files) {
    if (const std::optional<StoreScratch> save = StoreScratch::Of(file.url)) {
      nested.insert(save->target + "/");
    } else if (NameOf(file.url) == kSealFile && ParentOf(file.url) != target &&
               !IsPlacedCopy(HeadOrEmpty(store, file.url))) {
      nested.insert(ParentOf(file.url) + "/");
    }
  }
  return nested;
}

bool LiesIn(const std::set<std::string>& prefixes, const ObjectInfo& file) {
  return std::ranges::any_of(
      prefixes, [&](const std::string& prefix) { return file.url.starts_with(prefix); });
}

bool CopyObject(ObjectStore& store, const std::string& from, const std::string& to,
                const ObjectStore::PutOptions& options) {
  // Every store honours the conditions of a plain write, so all goes by one but large files of
  // tensors.
  constexpr uint64_t kMaxFetchedBytes = 16 * kMiB;
  const std::unique_ptr<File> file = OpenObject(store, from, Caching::kCached);
  if (!file) return false;
  if (from.ends_with(".safetensors") && file->size() > kMaxFetchedBytes)
    return store.Copy(from, file->size(), to, options).written;
  try {
    return store.Put(to, AsBytes(ReadStart(*file, file->size())), options).written;
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound || store.Head(from)) throw;
    return false;
  }
}

bool PlaceDocument(ObjectStore& store, const StoreScratch& save, const std::string& name,
                   const std::string& if_etag) {
  return CopyObject(store, JoinPath(save.directory(), name), JoinPath(save.target, name),
                    {save.copier(), if_etag});
}

void Settle(ObjectStore& store, const std::string& target) {
  for (int attempt = 0; attempt < kCommitAttempts; ++attempt) {
    Survey survey{target, MarkerOf(store, target)};
    survey.saves = FindStagedSaves(store, target);
    const StagedSave* const save = survey.committed();
    std::atomic<bool> placed = true;
    if (save != nullptr && save->sealed) {
      const auto unsettled = Unsettled(store, *save);
      // What was seen there is older than the marker only if that has not changed since.
      if (!unsettled.empty() && !survey.IsCurrent(store)) continue;
      SeveralAtOnce(unsettled.size(), [&](size_t i) {
        if (!PlaceDocument(store, save->names, unsettled[i].first, unsettled[i].second))
          placed = false;
      });
    }
    if (placed && survey.IsCurrent(store)) return;
  }
  throw SystemError(EBUSY, "put the files in place at", target);
}

void DropCopies(ObjectStore& store, const Survey& survey, std::chrono::milliseconds lease) {
  const StagedSave* const save = survey.committed();
  const auto is_live = [&](const StagedSave& other) { return other.IsLive(lease); };
  if (save == nullptr || std::ranges::any_of(survey.saves, is_live)) return;
  // Its notes are what spares its files when an earlier try with the same names is removed.
  const auto is_other = [&](const StagedSave& other) { return &other != save; };
  if (std::ranges::any_of(save->data,
                          [&](const std::string& url) { return survey.NotedBy(url, is_other); }))
    return;
  if (!save->sealed || Unsettled(store, *save).empty()) RemoveScratch(store, *save, false);
}

void FinishCommit(ObjectStore& store, const std::string& target, std::chrono::milliseconds lease) {
  const std::string lock = StoreScratch{target, NewSaveId(false)}.lock();
  const std::unique_ptr<Lease> held = Lease::Create(store, lock);
  Settle(store, target);
  held->Stop();
  store.Delete(lock, "");
  DropCopies(store, Survey::WithoutFiles(store, target), lease);
}

void VoidMarker(ObjectStore& store, const Survey& survey) {
  const ObjectStore::PutOptions options{std::string(kVoidWriter),
                                        survey.marker.value_or(ObjectInfo()).etag};
  if (survey.marker && !survey.IsCurrent(store)) return;
  store.Put(JoinPath(survey.target, kSealFile), AsBytes(RandomId()), options);
}

void RemoveSave(ObjectStore& store, const StagedSave& save, const StagedSave* spared,
                bool keep_flags) {
  SeveralAtOnce(save.data.size(), [&](size_t i) {
    store.AbortUploads(save.data[i]);
    if (spared == nullptr) {
      store.Delete(save.data[i], "");
    } else if (!std::ranges::binary_search(spared->data, save.data[i])) {
      store.DeleteReplaced(save.data[i], "");
    }
  });
  SeveralAtOnce(save.documents.size(), [&](size_t i) {
    store.AbortUploads(JoinPath(save.names.directory(), save.documents[i]));
  });
  RemoveScratch(store, save, keep_flags);
}

void RemovePrefixes(ObjectStore& store, std::span<const std::string> targets) {
  for (const std::string& target : targets) {
    store.Put(StoreScratch{target, RandomId()}.gone(), {}, {});
    store.Delete(JoinPath(target, kSealFile), "");
  }
  constexpr size_t kAtOnce = 4;  // Each has several requests under way.
  ParallelFor(targets.size(), kAtOnce, [&](size_t index) {
    const Survey survey = Survey::Listed(store, targets[index]);
    SeveralAtOnce(survey.files.size(), [&](size_t i) { store.Delete(survey.files[i].url, ""); });
    for (const StagedSave& save : survey.saves) RemoveSave(store, save, nullptr);
    DeleteObjects(store, survey.folders);
  });
}

}  // namespace tensorkeep
