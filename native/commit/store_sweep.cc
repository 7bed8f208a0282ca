#include <algorithm>
#include <set>

#include "base/random_id.h"
#include "commit/store_upkeep.h"
#include "storage/files.h"
#include "storage/lease.h"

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
    if ((is_noted && !survey.IsCommitted(save)) || (save.gone && !survey.marker))
      bytes += file.size;
  }
  leftover.bytes = bytes;
  return leftover;
}

// The prefixes within the target at which other checkpoints lie, or are being saved.
std::set<std::string> NestedTargets(ObjectStore& store, const Survey& survey) {
  std::set<std::string> nested;
  for (const ObjectInfo& file : survey.files) {
    if (const std::optional<StoreScratch> save = StoreScratch::Of(file.url)) {
      nested.insert(save->target + "/");
    } else if (NameOf(file.url) == kSealFile && ParentOf(file.url) != survey.target &&
               !store.Head(file.url)
                    .value_or(ObjectInfo())
                    .writer.ends_with(StoreScratch::kCopierSuffix)) {
      nested.insert(ParentOf(file.url) + "/");
    }
  }
  return nested;
}

// The files that no checkpoint has, where no save lives.
std::vector<std::string> Orphans(ObjectStore& store, const Survey& survey) {
  const StagedSave* const committed = survey.committed();
  const bool gone = !survey.marker && std::ranges::any_of(survey.saves, &StagedSave::gone);
  // Its notes were all listed only if its copy of the marker, which goes first, is there still.
  const bool knows_data =
      committed != nullptr && store.Head(JoinPath(committed->names.directory(), kSealFile));
  const std::set<std::string> nested =
      gone ? std::set<std::string>() : NestedTargets(store, survey);
  std::vector<std::string> orphans;
  for (const ObjectInfo& file : survey.files) {
    if (std::ranges::any_of(
            nested, [&](const std::string& prefix) { return file.url.starts_with(prefix); }))
      continue;
    bool is_orphan = gone;
    if (knows_data) {
      is_orphan = HasUniqueName(file.url) && !std::ranges::binary_search(committed->data, file.url);
    } else if (survey.hidden() && !gone) {
      is_orphan =
          store.Head(file.url).value_or(ObjectInfo()).writer.ends_with(StoreScratch::kCopierSuffix);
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
  DeleteObjects(store, orphans);
  const StagedSave* const committed = survey.committed();
  for (const StagedSave& save : survey.saves) {
    if (&save != committed) RemoveSave(store, save, committed);
  }
  if (committed == nullptr) return true;
  const std::string lock = StoreScratch{survey.target, RandomId()}.lock();
  const std::unique_ptr<Lease> held = Lease::Create(store, lock);
  Settle(store, survey.target);
  held->Stop();
  store.Delete(lock, "");
  DropCopies(store, Survey::WithoutFiles(store, survey.target), lease);
  return true;
}

}  // namespace

std::vector<Leftover> SweepPrefixes(ObjectStore& store, const std::string& directory,
                                    milliseconds lease, bool dry_run) {
  std::set<std::string> targets;
  for (const ObjectInfo& object : ListObjects(store, directory + "/", false)) {
    const std::optional<StoreScratch> save = StoreScratch::Of(object.url);
    if (save && (save->target == directory || ParentOf(save->target) == directory))
      targets.insert(save->target);
  }
  std::vector<Leftover> leftovers;
  for (const std::string& target : targets) {
    const Survey survey = Survey::Of(store, target);
    // A save that lives sweeps its own prefix as it commits.
    const auto is_live = [&](const StagedSave& save) { return save.IsLive(lease); };
    const bool dead =
        std::ranges::none_of(survey.saves, is_live) && (dry_run || Clear(store, survey, lease));
    for (const StagedSave& save : survey.saves)
      leftovers.push_back(
          Describe(survey, save, dead ? Leftover::State::kDead : Leftover::State::kLive));
  }
  return leftovers;
}

}  // namespace tensorkeep
