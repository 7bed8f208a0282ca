#include <algorithm>
#include <map>
#include <set>

#include "commit/store_upkeep.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

using std::chrono::milliseconds;

Leftover Describe(const Survey& survey, const StagedSave& save, Leftover::State state) {
  Leftover leftover{.state = state, .bytes = 0};
  if (!save.staged.empty()) leftover.paths.push_back(save.names.directory());
  if (save.lock_age) leftover.paths.push_back(save.names.lock());
  if (save.early) leftover.paths.push_back(save.names.early());
  if (save.gone) leftover.paths.push_back(save.names.gone());
  uint64_t bytes = 0;
  for (const ObjectInfo& object : survey.staged) {
    if (object.url.starts_with(save.names.Name(""))) bytes += object.size;
  }
  for (const ObjectInfo& file : survey.files) {
    const bool is_noted = std::ranges::binary_search(save.data, file.url);
    const bool is_left = save.gone && survey.removed() && !survey.IsLater(file);
    if ((is_noted && !survey.IsCommitted(save)) || is_left) bytes += file.size;
  }
  leftover.bytes = bytes;
  return leftover;
}

// The files that no checkpoint has, where no save lives.
std::vector<std::string> Orphans(ObjectStore& store, const Survey& survey) {
  const StagedSave* const committed = survey.committed();
  const bool gone = survey.removed();
  // Its notes were all listed only if its copy of the marker, which goes first, is there still.
  const bool knows_data =
      committed != nullptr && store.Head(JoinPath(committed->names.directory(), kSealFile));
  const std::set<std::string> nested =
      gone ? std::set<std::string>() : NestedTargets(store, survey.target, survey.files);
  std::vector<std::string> orphans;
  for (const ObjectInfo& file : survey.files) {
    if (file.url == JoinPath(survey.target, kSealFile) && survey.marker) continue;
    if (LiesIn(nested, file) || survey.IsLater(file)) continue;
    bool is_orphan = gone;
    if (knows_data) {
      is_orphan = HasUniqueName(file.url) && !std::ranges::binary_search(committed->data, file.url);
    } else if (survey.flagged() && !gone) {
      is_orphan =
          (survey.marker && HasUniqueName(file.url)) || IsPlacedCopy(HeadOrEmpty(store, file.url));
    }
    if (is_orphan) orphans.push_back(file.url);
  }
  return orphans;
}

// False if someone has committed meanwhile.
bool Clear(ObjectStore& store, const Survey& survey, milliseconds lease) {
  for (const StagedSave& save : survey.saves) {
    if (save.lock_age) store.Delete(save.names.lock(), "");
    // It may have died while a large file was being copied to its fixed name.
    SeveralAtOnce(save.documents.size(), [&](size_t i) {
      store.AbortUploads(JoinPath(survey.target, save.documents[i]));
    });
  }
  const std::vector<std::string> orphans = Orphans(store, survey);
  if (!survey.IsCurrent(store)) return false;
  if (survey.removed()) {
    DeleteObjects(store, orphans);
  } else {
    SeveralAtOnce(orphans.size(), [&](size_t i) { store.DeleteReplaced(orphans[i], ""); });
  }
  const StagedSave* const committed = survey.committed();
  for (const StagedSave& save : survey.saves) {
    // Without the notes of the committed save, any of a fenced one's files may be that one's too.
    const bool keeps_data = save.names.is_fenced() && survey.has_commit() &&
                            (committed == nullptr || !committed->sealed);
    if (&save != committed) RemoveSave(store, save, keeps_data ? &save : committed);
  }
  if (IsVoid(survey.marker) && survey.IsCurrent(store))
    store.Delete(survey.marker->url, survey.marker->etag);
  if (committed != nullptr) FinishCommit(store, survey.target, lease);
  return true;
}

using IsLive = std::function<bool(const StagedSave&)>;

// Surveys a prefix so that no fenced save which counts as dead can commit while it is removed. Such
// a save has flagged its early files before it passed its fence, and its marker may be on its way.
// `has_lost_notes` says that there may be files which no save accounts for.
Survey SurveyAndRevoke(ObjectStore& store, const std::string& target, const IsLive& is_live,
                       bool has_lost_notes = false) {
  const auto may_commit = [&](const StagedSave& save) {
    return save.names.is_fenced() && save.early && !is_live(save);
  };
  for (int attempt = 0; attempt < kCommitAttempts; ++attempt) {
    Survey survey = Survey::Of(store, target);
    const auto is_noted = [&](const ObjectInfo& file) {
      return survey.NotedBy(file.url, [](const StagedSave&) { return true; });
    };
    const bool has_strays =
        std::ranges::none_of(survey.saves, is_live) &&
        (survey.marker || (has_lost_notes && !std::ranges::all_of(survey.files, is_noted)));
    if (!has_strays && std::ranges::none_of(survey.saves, may_commit)) return survey;
    // Under a void marker all data files are removed, so it must not stand beside another
    // program's checkpoint. Other files of that program come to no harm.
    const bool may_void = survey.flagged() ? std::ranges::none_of(survey.foreign, MarksCheckpoint)
                                           : survey.HoldsOnlyRemains(store);
    if (IsVoid(survey.marker) || !may_void) return survey;
    VoidMarker(store, survey);
  }
  throw SystemError(EBUSY, "end the saves to", target);
}

// The prefixes at and directly in `directory` that have a scratch, or a marker and nothing else.
std::set<std::string> TargetsIn(const std::string& directory, std::span<const ObjectInfo> objects) {
  std::set<std::string> targets;
  std::set<std::string> marked;
  std::map<std::string, size_t> counts;
  const auto is_near = [&](const std::string& target) {
    return target == directory || ParentOf(target) == directory;
  };
  for (const ObjectInfo& object : objects) {
    if (object.url.ends_with('/')) continue;
    const std::optional<StoreScratch> save = StoreScratch::Of(object.url);
    if (save && is_near(save->target)) targets.insert(save->target);
    const std::string child = object.url.substr(0, object.url.find('/', directory.size() + 1));
    ++counts[child];
    if (object.url == JoinPath(child, kSealFile)) marked.insert(child);
  }
  for (const std::string& child : marked) {
    if (counts[child] == 1) targets.insert(child);
  }
  return targets;
}

}  // namespace

std::vector<Leftover> SweepPrefixes(ObjectStore& store, const std::string& directory,
                                    milliseconds lease, bool dry_run) {
  const auto is_live = [&](const StagedSave& save) { return save.IsLive(lease); };
  std::vector<Leftover> leftovers;
  for (const std::string& target :
       TargetsIn(directory, ListObjects(store, directory + "/", false))) {
    const Survey survey =
        dry_run ? Survey::Of(store, target) : SurveyAndRevoke(store, target, is_live);
    // A save that lives sweeps its own prefix as it commits.
    const bool dead =
        std::ranges::none_of(survey.saves, is_live) && (dry_run || Clear(store, survey, lease));
    for (const StagedSave& save : survey.saves)
      leftovers.push_back(
          Describe(survey, save, dead ? Leftover::State::kDead : Leftover::State::kLive));
  }
  return leftovers;
}

void TakeOverRun(ObjectStore& store, const std::string& directory,
                 std::span<const ObjectInfo> objects) {
  // An earlier release does not fence its saves. They were last renewed at about the time of its
  // lock, which has lapsed.
  const milliseconds lease = store.lease() / 2;
  for (const std::string& target : TargetsIn(directory, objects)) {
    const auto is_live = [&](const StagedSave& save) {
      return save.IsLive(lease) && (target == directory || !save.names.is_fenced());
    };
    const Survey survey = SurveyAndRevoke(store, target, is_live);
    try {
      if (std::ranges::none_of(survey.saves, is_live)) Clear(store, survey, lease);
    } catch (const Error&) {
      continue;  // What stays is in nobody's way.
    }
  }
}

void SweepAfterFailure(ObjectStore& store, const std::string& target) {
  const auto is_live = [&](const StagedSave& save) { return save.IsLive(store.lease()); };
  const Survey survey = SurveyAndRevoke(store, target, is_live, /*has_lost_notes=*/true);
  if (std::ranges::none_of(survey.saves, is_live)) Clear(store, survey, store.lease());
}

}  // namespace tensorkeep
