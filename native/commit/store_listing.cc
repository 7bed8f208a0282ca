#include "commit/store_listing.h"

#include <algorithm>

#include "commit/object_file.h"
#include "commit/store_scratch.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// A ListedFile has its size from a listing, and so takes no request unless it is read.
class ListedFile : public ReadOnlyFile {
 public:
  ListedFile(ObjectStore& store, const ObjectInfo& object, std::unique_ptr<File>& opened)
      : store_(store), object_(object), opened_(opened) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    if (!opened_) opened_ = OpenObject(store_, object_.url, Caching::kCached);
    return opened_ ? opened_->ReadSome(offset, into) : 0;
  }

  uint64_t size() const override { return object_.size; }

 private:
  ObjectStore& store_;
  const ObjectInfo& object_;
  std::unique_ptr<File>& opened_;
};

// A ListedStep is a step as one listing has found it. Not thread-safe.
class ListedStep : public Source {
 public:
  // Fetches the files that a StepReader is going to read.
  ListedStep(ObjectStore& store, const std::string& path, std::span<const ObjectInfo> objects)
      : store_(store), objects_(objects), opened_(objects.size()) {
    std::vector<size_t> wanted;
    for (size_t i = 0; i < objects.size(); ++i) {
      const std::string name = objects[i].url.substr(path.size() + 1);
      if (name == kOrbaxStepFile || name == kMetricsFile || name == kStepNotesFile ||
          name.starts_with(kLateMetricsPrefix) || NameOf(objects[i].url) == kSealFile) {
        wanted.push_back(i);
      }
    }
    SeveralAtOnce(wanted.size(), [&](size_t i) {
      opened_[wanted[i]] = OpenObject(store, objects[wanted[i]].url, Caching::kCached);
    });
  }

  std::unique_ptr<File> Open(const std::string& path, Caching /*caching*/) override {
    const auto found = std::ranges::find(objects_, path, &ObjectInfo::url);
    if (found == objects_.end()) return nullptr;
    return std::make_unique<ListedFile>(store_, *found, opened_[found - objects_.begin()]);
  }

  FileInfo Stat(const std::string& path) override {
    if (const std::unique_ptr<File> file = Open(path, Caching::kCached))
      return {.kind = FileInfo::Kind::kOther, .size = file->size()};
    return {List(path).empty() ? FileInfo::Kind::kAbsent : FileInfo::Kind::kDirectory};
  }

  std::vector<std::string> List(const std::string& directory) override {
    return NamesAmong(objects_, directory);
  }

 private:
  ObjectStore& store_;
  const std::span<const ObjectInfo> objects_;
  std::vector<std::unique_ptr<File>> opened_;
};

}  // namespace

std::vector<std::string> NamesAmong(std::span<const ObjectInfo> objects,
                                    const std::string& directory) {
  const std::string prefix = directory + "/";
  std::vector<std::string> names;
  for (const ObjectInfo& object : objects) {
    if (!object.url.starts_with(prefix)) continue;
    std::string_view rest = std::string_view(object.url).substr(prefix.size());
    const std::string name(TakeUntil(rest, '/'));
    // Consoles make an empty object for a folder. A save's scratch would look like an item.
    if (!name.empty() && !StoreScratch::Of("/" + name)) names.push_back(name);
  }
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

std::optional<StepFiles> ReadStepAtRest(ObjectStore& store, const std::string& path) {
  const ObjectStore::Page before = store.List(path + "/", false, "");
  const auto has = [&](std::string_view name) {
    return std::ranges::count(before.objects, JoinPath(path, name), &ObjectInfo::url) > 0;
  };
  // An item has no notes, and goes by the marker of its step.
  if (!before.next.empty() || !has(kSealFile) || !has(kStepNotesFile) ||
      HasScratch(before.objects)) {
    return std::nullopt;
  }
  ListedStep listed(store, path, before.objects);
  StepFiles step = ReadStepFiles(listed, path);
  if (!step.is_sealed || step.damage || step.loss) return std::nullopt;
  const ObjectStore::Page after = store.List(path + "/", false, "");
  if (!after.next.empty() || !AreSameObjects(before.objects, after.objects)) return std::nullopt;
  return step;
}

}  // namespace tensorkeep
