#include "commit/foreign_files.h"

#include <algorithm>
#include <set>

#include "commit/store_scratch.h"
#include "format/seal.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kMetricsDirectory = kMetricsFile.substr(0, kMetricsFile.find('/'));

bool IsArrayDocument(std::string_view name) { return name == ".zarray" || name == "zarr.json"; }

class ForeignFileSearch {
 public:
  ForeignFileSearch(Source& source, const StepOutline& step)
      : source_(source), step_(step), trees_(step.trees.begin(), step.trees.end()) {
    for (const std::string& tree : trees_) AddParentsOf(tree + "/");
  }

  std::vector<std::string> Run() && {
    if (IsDirectory("")) Search("", false);
    std::ranges::sort(foreign_);
    return std::move(foreign_);
  }

 private:
  std::string PathOf(const std::string& name) const { return JoinNonEmpty(step_.path, name); }

  // A symbolic link is no directory, since removing it removes nothing else. A store has no links,
  // and lists nothing below an object.
  bool IsDirectory(const std::string& name) const {
    return !IsLocal(step_.path) || source_.Stat(PathOf(name)).kind == FileInfo::Kind::kDirectory;
  }

  void AddParentsOf(const std::string& name) {
    for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1))
      parents_.insert(name.substr(0, end));
  }

  void AddOwn(const std::string& name) {
    own_.insert(name);
    AddParentsOf(name);
  }

  // False if the directory has no seal, or one that is damaged or Orbax's.
  bool AddSealedFiles(const std::string& prefix) {
    const std::string seal = Concat(prefix, kSealFile);
    try {
      const std::string text = ReadTextFile(source_, PathOf(seal), kMaxSealBytes).value_or("");
      for (const SealedFile& file : DecodeSeal(text)) AddOwn(prefix + file.name);
    } catch (const Error& error) {
      if (error.code() != Code::kCorrupt && error.code() != Code::kLimit) throw;
      return false;
    }
    AddOwn(seal);
    return true;
  }

  // Without OCDBT, Orbax makes a directory for each array, and nests those whose keys have a slash.
  bool HoldsOnlyArrays(const std::string& directory) const {
    if (!IsDirectory(directory)) return false;
    std::vector<std::string> names = source_.List(PathOf(directory));
    std::erase_if(names, IsLitter);
    const auto holds_only_arrays = [&](const std::string& name) {
      return HoldsOnlyArrays(JoinPath(directory, name));
    };
    return std::ranges::any_of(names, IsArrayDocument) ||
           (!names.empty() && std::ranges::all_of(names, holds_only_arrays));
  }

  void SearchArrays(const std::string& directory) {
    for (const std::string& name : source_.List(PathOf(directory))) {
      const std::string entry = JoinPath(directory, name);
      // Zarr 2 names a chunk by its numbers, and Zarr 3 keeps all of them below `c`.
      const bool is_chunk = name == "c" || name.find_first_not_of("0123456789.") == name.npos;
      if (is_chunk || IsArrayDocument(name) || IsLitter(name)) continue;
      if (HoldsOnlyArrays(entry)) {
        SearchArrays(entry);
      } else {
        AddForeign(entry);
      }
    }
  }

  // Whether a file in a directory without a seal has a name that we or Orbax give.
  bool HasOwnName(const std::string& directory, const std::string& name) const {
    const std::string entry = JoinNonEmpty(directory, name);
    if (IsCheckpointFileName(name) || IsArrayNotesFile(entry) || entry == kMetricsFile) return true;
    if (name == kStepNotesFile || name == "orbax.checkpoint") return true;
    // Early versions of Orbax kept the tree in the file `checkpoint`.
    return name == "checkpoint" && trees_.contains(directory) &&
           source_.List(PathOf(entry)).empty();
  }

  // A store with real directories lists them after their last object is gone.
  void AddForeign(const std::string& entry) {
    if (source_.Stat(PathOf(entry)).exists()) foreign_.push_back(entry);
  }

  void Search(const std::string& directory, bool is_sealed) {
    const std::string prefix = directory.empty() ? "" : directory + "/";
    if (directory.empty() || trees_.contains(directory)) is_sealed = AddSealedFiles(prefix);
    if (directory.empty() && !is_sealed) {
      for (const std::string& file : step_.files) AddOwn(file);
    }
    for (const auto& [name, kind] : source_.ListEntries(PathOf(directory))) {
      const std::string entry = prefix + name;
      // A data file that no seal lists was left by a save that failed.
      if (own_.contains(entry) || HasUniqueName(PathOf(entry))) continue;
      if (IsLitter(name) || name.starts_with(".tensorkeep-")) continue;
      if (directory.empty() && name.starts_with(kLateMetricsPrefix)) continue;
      const bool is_parent = parents_.contains(entry);
      const bool may_be_parent =
          is_sealed ? name == kDataDirectory  // It is empty in a tree without arrays.
                    : IsCheckpointDirectoryName(name) || entry == kMetricsDirectory;
      if (!is_sealed && !is_parent && trees_.contains(directory) && HoldsOnlyArrays(entry)) {
        SearchArrays(entry);
      } else if ((is_parent || may_be_parent) &&
                 (kind ? kind == FileInfo::Kind::kDirectory : IsDirectory(entry))) {
        Search(entry, is_sealed);
      } else if (!is_parent && (is_sealed || !HasOwnName(directory, name))) {
        AddForeign(entry);
      }
    }
  }

  Source& source_;
  const StepOutline& step_;
  const std::set<std::string> trees_;
  std::set<std::string> own_;
  std::set<std::string> parents_;  // The directories that hold the step's own files.
  std::vector<std::string> foreign_;
};

// A copy needs no transaction, since the original stays until the copy is durable.
void MoveOrCopy(Repository& repository, const std::string& from, const std::string& to) {
  if (repository.RenameStep(from, to)) return;
  if (const std::unique_ptr<File> file = repository.Open(from, Caching::kCached)) {
    Sink& sink = repository.sink();
    CopyDurably(*file, file->size(), *sink.Create(to, Caching::kCached), from);
    sink.SyncDirectory(ParentOf(to));
  } else if (repository.Stat(from).kind == FileInfo::Kind::kOther) {
    throw Error(Code::kIo, Concat(from, " can be neither moved nor copied; move it away"));
  } else {
    repository.MakeDirectoryFor(Readers::Of(repository, from), to);
  }
  // In a store, an object may have others below it too.
  for (const std::string& name : repository.List(from))
    MoveOrCopy(repository, JoinPath(from, name), JoinPath(to, name));
}

}  // namespace

std::vector<std::string> ListForeignFiles(Source& source, const StepOutline& step) {
  return ForeignFileSearch(source, step).Run();
}

void MoveForeignFiles(Repository& repository, const std::string& from,
                      const std::vector<std::string>& names, const std::string& to) {
  Readers readers;
  for (const std::string& name : names) {
    for (std::string path = JoinPath(from, name); path != from;) {
      path = ParentOf(path);
      readers = readers & Readers::Of(repository, path);
    }
  }
  repository.MakeDirectoryFor(readers, to);
  for (const std::string& name : names)
    MoveOrCopy(repository, JoinPath(from, name), JoinPath(to, name));
}

}  // namespace tensorkeep
