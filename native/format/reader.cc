#include "format/reader.h"

#include <algorithm>
#include <map>
#include <utility>

#include "codec/crc32c.h"
#include "format/layout.h"
#include "format/orbax_tree.h"
#include "storage/files.h"
#include "storage/object_store.h"

namespace tensorkeep {
namespace {

class Loader {
 public:
  Loader(Source& source, std::string directory, Caching caching)
      : source_(source),
        directory_(std::move(directory)),
        data_caching_(caching),
        checkpoint_{.files = std::make_shared<FileSet>(source, directory_, caching)} {}

  OpenCheckpoint Load() {
    const std::unique_ptr<File> seal = Open(kSealFile);
    const std::string seal_text = seal ? ReadStart(*seal, kMaxSealBytes) : "";
    if (!WithoutEditorMarks(seal_text).starts_with(kSealMagic) && !HasFilesOfOurs()) {
      return {OpenCheckpoint::Kind::kDirectory, checkpoint_.files};
    }
    if (!seal) throw Corrupt(kSealFile, ": the file is missing");

    std::vector<SealedFile> data_files;
    const std::vector<SealedFile> sealed = ParseSeal(seal_text);
    if (MinParallelCalls(directory_) > 1) OpenAhead(sealed);
    for (const SealedFile& file : sealed) {
      checkpoint_.stored_bytes += file.size;
      if (file.checksum) {
        ReadDocument(file);
      } else {
        OpenDataFile(file);
        data_files.push_back(file);
      }
    }
    checkpoint_.step_text = std::move(kept_[std::string(kOrbaxStepFile)]);
    if (!kept_.contains(kTreeFile) && !kept_.contains(kManifestFile)) return std::move(checkpoint_);
    checkpoint_.tree = std::move(Needed(kTreeFile));
    if (checkpoint_.tree.empty()) throw Corrupt(kTreeFile, " is empty");
    const auto read_node = [&](const ocdbt::Location& at) {
      const Bytes nodes = AsBytes(Needed(at.file));
      if (at.offset > nodes.size() || at.length > nodes.size() - at.offset) {
        throw Corrupt("an OCDBT node lies outside its file");
      }
      return nodes.subspan(at.offset, at.length);
    };
    checkpoint_.index = DecodeArrayIndex(AsBytes(Needed(kManifestFile)), read_node,
                                         AsBytes(Needed(kChecksumsFile)), data_files);
    for (const auto& [name, text] : kept_) {
      if (name.ends_with(kFingerprintsSuffix)) checkpoint_.index.SetFingerprints(text);
    }
    return std::move(checkpoint_);
  }

 private:
  std::unique_ptr<File> Open(std::string_view name, Caching caching = Caching::kCached) {
    const auto ahead = opened_.find(name);
    if (ahead == opened_.end()) return source_.Open(JoinPath(directory_, name), caching);
    return std::move(ahead->second);
  }

  // Opens the files side by side, where each is a round trip. Open then hands them out.
  void OpenAhead(std::span<const SealedFile> sealed) {
    constexpr size_t kMostFiles = 1000;  // Each may hold its first bytes.
    std::vector<std::unique_ptr<File>> files(std::min(sealed.size(), kMostFiles));
    SeveralAtOnce(files.size(), [&](size_t i) {
      files[i] = Open(sealed[i].name, sealed[i].checksum ? Caching::kCached : data_caching_);
    });
    for (size_t i = 0; i < files.size(); ++i) opened_[sealed[i].name] = std::move(files[i]);
  }

  std::vector<SealedFile> ParseSeal(const std::string& text) {
    checkpoint_.stored_bytes = text.size();
    try {
      return DecodeSeal(text);
    } catch (const Error& error) {
      throw error.InIfCorrupt(kSealFile);
    }
  }

  bool HasFilesOfOurs() {
    if (Open(kTreeFile) || Open(kChecksumsFile)) return true;
    const std::unique_ptr<File> orbax_tree = Open(kOrbaxTreeFile);
    return orbax_tree &&
           WithoutEditorMarks(ReadStart(*orbax_tree, 64)).starts_with(kOrbaxTreeStart);
  }

  void ReadDocument(const SealedFile& sealed) {
    const bool needed = sealed.name == kTreeFile || sealed.name == kManifestFile ||
                        sealed.name == kChecksumsFile || sealed.name.ends_with(kIndexSuffix);
    metadata_bytes_ += std::min<uint64_t>(sealed.size, kMaxMetadataBytes);
    const size_t limit = sealed.name == kTreeFile ? kMaxTreeFileBytes : kMaxMetadataFileBytes;
    if (sealed.size > limit || metadata_bytes_ > kMaxMetadataBytes) {
      throw Error(Code::kLimit, Concat(sealed.name, " has ", sealed.size, " bytes; the limit is ",
                                       limit, ", and ", kMaxMetadataBytes, " for all metadata"));
    }
    try {
      if (!needed && sealed.name != kOrbaxStepFile && !sealed.name.ends_with(kFingerprintsSuffix))
        return ReadChecked(sealed, [](auto) {});
      std::string contents;
      contents.reserve(sealed.size);
      ReadChecked(sealed, [&](std::string_view piece) { contents += piece; });
      kept_[sealed.name] = std::move(contents);
    } catch (const Error& error) {
      if (needed) throw error.InIfCorrupt(sealed.name);
      checkpoint_.damage.push_back({sealed.name, error});
    }
  }

  // The pieces are known to be sound only once this has returned.
  void ReadChecked(const SealedFile& sealed, const std::function<void(std::string_view)>& take) {
    const std::unique_ptr<File> file = Open(sealed.name);
    if (!file) throw Corrupt("the file is missing");
    const auto wrong_size = [&] {
      return Corrupt("it should have ", sealed.size, " bytes but has ", file->size());
    };
    if (file->size() < sealed.size || file->size() > sealed.size + kMaxEditorMarks)
      throw wrong_size();
    // An editor's marks are at both ends, so such a file is read in one piece.
    const bool has_marks = file->size() > sealed.size;
    std::string buffer(has_marks ? file->size() : std::min<size_t>(sealed.size, 4 * kMiB), '\0');
    uint32_t checksum = 0;
    for (uint64_t at = 0; at < file->size(); at += buffer.size()) {
      buffer.resize(std::min<uint64_t>(buffer.size(), file->size() - at));
      if (ReadAll(*file, at, AsMutableBytes(buffer)) != buffer.size()) throw wrong_size();
      const std::string_view piece =
          has_marks && buffer.find('{') <= 3 ? WithoutEditorMarks(buffer) : buffer;
      if (has_marks && piece.size() != sealed.size) throw wrong_size();
      checksum = Crc32c(AsBytes(piece), checksum);
      take(piece);
    }
    if (checksum != sealed.checksum) throw Corrupt("it does not match its checksum");
  }

  void OpenDataFile(const SealedFile& sealed) {
    std::unique_ptr<File> file = Open(sealed.name, data_caching_);
    if (!file) {
      checkpoint_.damage.push_back({sealed.name, Corrupt("the file is missing")});
    } else if (file->size() != sealed.size) {
      checkpoint_.damage.push_back(
          {sealed.name, Corrupt("it should have ", sealed.size, " bytes but has ", file->size())});
    }
    checkpoint_.files->AddPinned(sealed.name, std::move(file));  // Numbered as the index has them.
  }

  std::string& Needed(std::string_view name) {
    const auto found = kept_.find(name);
    if (found == kept_.end()) throw Corrupt(kSealFile, " does not list ", name.substr(0, 100));
    return found->second;
  }

  Source& source_;
  const std::string directory_;
  const Caching data_caching_;
  OpenCheckpoint checkpoint_;
  std::map<std::string, std::string, std::less<>> kept_;
  std::map<std::string, std::unique_ptr<File>, std::less<>> opened_;
  size_t metadata_bytes_ = 0;
};

}  // namespace

size_t OpenCheckpoint::ReadData(uint32_t file, uint64_t offset, MutableBytes into) const {
  if (file == StoredChunk::kZeros) {
    std::ranges::fill(into, 0);
    return into.size();
  }
  const std::shared_ptr<File> open = files->Open(file, Caching::kDirect);
  const size_t size = ReadAll(*open, offset, into);
  files->CheckNotRewritten(file, *open);
  return size;
}

OpenCheckpoint ReadCheckpoint(Source& source, const std::string& path, Caching caching) {
  // Files that were read while a save replaced the directory look like damage, since they do not
  // match one seal. So a verdict stands only if the directory is still the same.
  constexpr int kAttempts = 1000;
  Source::Location seen = source.Locate(path);
  const auto unchanged = [&] {
    const Source::Location before = std::exchange(seen, source.Locate(path));
    return seen == before;
  };
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::optional<OpenCheckpoint> checkpoint;
    try {
      if (!seen.info.exists()) throw Error(Code::kNotFound, "there is no such directory or file");
      if (seen.info.kind != FileInfo::Kind::kDirectory) {
        return {OpenCheckpoint::Kind::kFile,
                std::make_shared<FileSet>(source, ParentOf(path), caching)};
      }
      checkpoint = Loader(source, seen.path, caching).Load();
    } catch (const Error&) {
      if (unchanged()) throw;
      continue;
    }
    const bool is_sound =
        checkpoint->kind == OpenCheckpoint::Kind::kOwn && checkpoint->damage.empty();
    if (is_sound || unchanged()) return std::move(*checkpoint);
  }
  throw Error(Code::kIo, "it is replaced faster than it can be opened");
}

}  // namespace tensorkeep
