#include "commit/store_repository.h"

#include <algorithm>

#include "base/error.h"
#include "commit/object_file.h"
#include "commit/store_scratch.h"
#include "storage/files.h"
#include "storage/lease.h"

namespace tensorkeep {
namespace {

bool IsBucket(std::string_view url) { return std::ranges::count(url, '/') <= 2; }

uint64_t HashOf(const std::string& text) { return std::hash<std::string>()(text); }

class ObjectStorage : public Storage {
 public:
  explicit ObjectStorage(ObjectStore& store) : store_(store) {}

  ObjectStore* objects() override { return &store_; }
  size_t write_buffer_bytes() const override { return kPartBytes; }

  std::unique_ptr<File> Create(const std::string& path, Caching /*caching*/) override {
    if (!StoreScratch::Of(path) && store_.Head(path)) throw SystemError(EEXIST, "create", path);
    return CreateObject(store_, path);
  }

  std::unique_ptr<File> Open(const std::string& path, Caching caching) override {
    return IsBucket(path) ? nullptr : OpenObject(store_, ObjectOf(path), caching);
  }

  std::unique_ptr<FileLock> TryLock(const std::string& path) override {
    return Lease::TryToTake(store_, path);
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
    const std::vector<ObjectInfo> objects = ListObjects(store_, path + "/", true, any);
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

  std::string RealPath(const std::string& path) override {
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

  std::vector<std::string> List(const std::string& directory) override {
    std::vector<std::string> names;
    for (const ObjectInfo& object : ListObjects(store_, directory + "/", true)) {
      std::string_view rest = std::string_view(object.url).substr(directory.size() + 1);
      // Consoles make an empty object for a folder.
      if (const std::string_view name = TakeUntil(rest, '/'); !name.empty())
        names.emplace_back(name);
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  bool MakeDirectory(const std::string& /*path*/, uint32_t /*permissions*/) override {
    return true;
  }
  void SyncDirectory(const std::string& /*path*/) override {}

  bool Rename(const std::string& from, const std::string& /*to*/) override {
    throw Error(Code::kUnsupported, Concat("an object store cannot rename ", from));
  }
  Exchanged Exchange(const std::string& /*a*/, const std::string& /*b*/) override {
    return Exchanged::kUnsupported;
  }
  bool Link(const std::string& /*from*/, const std::string& /*to*/) override { return false; }

  void Remove(const std::string& path, FileInfo::Kind kind) override {
    if (kind == FileInfo::Kind::kDirectory) return;
    if (ObjectOf(path) != path) store_.Delete(ObjectOf(path), "");
    store_.Delete(path, "");
  }

 private:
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

std::unique_ptr<Storage> NewObjectStorage(ObjectStore& store) {
  return std::make_unique<ObjectStorage>(store);
}

}  // namespace tensorkeep
