#include "commit/store_scratch.h"

#include <algorithm>

#include "base/random_id.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kMark = "/.tensorkeep-";

}  // namespace

std::optional<StoreScratch> StoreScratch::Of(std::string_view url) {
  const size_t mark = url.rfind(kMark);
  if (mark == std::string_view::npos) return std::nullopt;
  std::string_view rest = url.substr(mark + kMark.size());
  const std::string_view id = TakeUntil(rest, '.');
  const std::string_view role = TakeUntil(rest, '/');
  if (id.size() != kRandomIdLength || !ParseNumber(id, 16)) return std::nullopt;
  if (role != "lock" && role != "new" && role != "early" && role != "gone") return std::nullopt;
  return StoreScratch{std::string(url.substr(0, mark)), std::string(id)};
}

std::string StoreScratch::Name(std::string_view role) const {
  return Concat(target, kMark, id, role);
}

std::optional<ObjectInfo> MarkerOf(ObjectStore& store, const std::string& target) {
  return store.Head(JoinPath(target, kSealFile));
}

bool HasUniqueName(std::string_view url) {
  if (NameOf(ParentOf(url)) != kDataDirectory) return false;
  const std::string name = NameOf(url);
  for (size_t at = 0; at + kRandomIdLength <= name.size(); ++at) {
    if (ParseNumber(std::string_view(name).substr(at, kRandomIdLength), 16)) return true;
  }
  return false;
}

bool HasScratch(std::span<const ObjectInfo> objects) {
  return std::ranges::any_of(
      objects, [](const ObjectInfo& object) { return StoreScratch::Of(object.url).has_value(); });
}

std::string ObjectOf(const std::string& path) {
  const std::optional<StoreScratch> scratch = StoreScratch::Of(path);
  if (!scratch || !HasUniqueName(path)) return path;
  return scratch->target + path.substr(scratch->directory().size());
}

std::vector<StagedSave> FindStagedSaves(ObjectStore& store, const std::string& target) {
  return StagedSavesAmong(ListObjects(store, Concat(target, kMark), false), target);
}

bool MayShareData(ObjectStore& store, const StoreScratch& save) {
  const auto is_other = [&](const StagedSave& other) { return other.names.id != save.id; };
  return save.is_fenced() && (std::ranges::any_of(FindStagedSaves(store, save.target), is_other) ||
                              MarkerOf(store, save.target));
}

std::vector<StagedSave> StagedSavesAmong(std::span<const ObjectInfo> objects,
                                         const std::string& target) {
  std::vector<StagedSave> saves;
  for (const ObjectInfo& object : objects) {
    const std::optional<StoreScratch> names = StoreScratch::Of(object.url);
    if (!names || names->target != target) continue;
    auto save = std::ranges::find(saves, names->id, [](const StagedSave& s) { return s.names.id; });
    if (save == saves.end()) save = saves.insert(saves.end(), {.names = *names});
    save->early |= object.url == names->early();
    save->gone |= object.url == names->gone();
    if (object.url == names->lock()) save->lock_age = object.age;
    if (!object.url.starts_with(names->directory() + "/")) continue;
    save->staged.push_back(object.url);
    std::string name = object.url.substr(names->directory().size() + 1);
    if (name == kSealFile) {
      save->sealed = true;
    } else if (HasUniqueName(object.url)) {
      save->data.push_back(JoinPath(target, name));
    } else {
      save->documents.push_back(std::move(name));
    }
  }
  for (StagedSave& save : saves) std::ranges::sort(save.data);
  return saves;
}

const StagedSave* SaveWithId(const std::vector<StagedSave>& saves, std::string_view id) {
  const auto found =
      std::ranges::find_if(saves, [&](const StagedSave& save) { return save.names.id == id; });
  return found == saves.end() ? nullptr : &*found;
}

}  // namespace tensorkeep
