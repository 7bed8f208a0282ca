#include "checkpoint/orbax_reader.h"

#include <algorithm>
#include <deque>
#include <map>

#include "checkpoint/layout.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kZarr2DocumentKey = "/.zarray";

// The chunks that are inline in the index, as if they were a file.
class InlineChunks : public File {
 public:
  explicit InlineChunks(std::string bytes) : bytes_(std::move(bytes)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    return bytes_.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  }
  size_t WriteSome(uint64_t /*offset*/, Bytes /*bytes*/) override {
    throw Error(Code::kIo, "it is read-only");
  }
  uint64_t size() const override { return bytes_.size(); }
  void SyncAndClose() override {}

 private:
  std::string bytes_;
};

class OrbaxLoader {
 public:
  OrbaxLoader(Storage& storage, std::string directory)
      : storage_(storage), directory_(std::move(directory)) {
    checkpoint_.by_orbax = true;
    checkpoint_.data_files.push_back({std::string(kManifestFile)});
  }

  OpenCheckpoint Load() {
    checkpoint_.tree = Read(kOrbaxTreeFile);
    checkpoint_.strings = Read("_strings.json");
    checkpoint_.step_text = Read(kOrbaxStepFile);
    // A tree with no arrays has no store; whether one is missing shows when they are looked up.
    if (const std::string manifest = Read(kManifestFile); !manifest.empty()) {
      ocdbt::ForEachEntry(
          AsBytes(manifest), [&](const ocdbt::Location& at) { return ReadNode(at); },
          [&](const ocdbt::Entry& entry) { Add(entry); });
    }
    if (described_ != checkpoint_.index.arrays.size())
      throw Corrupt("the index has chunks with no .zarray");
    checkpoint_.data_files[0].file = std::make_unique<InlineChunks>(std::move(inline_chunks_));
    return std::move(checkpoint_);
  }

 private:
  std::string Read(std::string_view name) {
    std::string text =
        ReadTextFile(storage_, JoinPath(directory_, name), kMaxTreeFileBytes).value_or("");
    checkpoint_.stored_bytes += text.size();
    return text;
  }

  void Spend(size_t bytes) {
    kept_bytes_ += bytes;
    if (kept_bytes_ > kGiB) throw Error(Code::kLimit, "its index takes more than 1 GiB");
  }

  // The number of the file that holds a location.
  uint32_t FileOf(const ocdbt::Location& at) {
    const auto [known, is_new] =
        file_numbers_.try_emplace(std::string(at.file), checkpoint_.data_files.size());
    if (is_new) {
      if (!StaysInside(at.file)) throw Corrupt("the index names a file outside the checkpoint");
      std::unique_ptr<File> file = storage_.Open(JoinPath(directory_, at.file), Caching::kCached);
      if (!file) throw Corrupt(at.file, ": the file is missing");
      checkpoint_.stored_bytes += file->size();
      checkpoint_.data_files.push_back({known->first, std::move(file)});
    }
    const uint64_t size = checkpoint_.data_files[known->second].file->size();
    if (at.offset > size || at.length > size - at.offset)
      throw Corrupt(at.file, ": the file is cut short");
    if (at.length > UINT32_MAX)
      throw Error(Code::kLimit, "a stored chunk is past the limit of 4 GiB");
    return known->second;
  }

  Bytes ReadNode(const ocdbt::Location& at) {
    File& file = *checkpoint_.data_files[FileOf(at)].file;
    Spend(at.length);
    std::string& node = nodes_.emplace_back(at.length, '\0');
    node.resize(ReadAll(file, at.offset, AsMutableBytes(node)));
    return AsBytes(node);
  }

  StoredArray& ArrayNamed(std::string_view name) {
    std::vector<StoredArray>& arrays = checkpoint_.index.arrays;
    const auto [known, is_new] = array_numbers_.try_emplace(std::string(name), arrays.size());
    if (is_new) arrays.push_back({known->first});
    return arrays[known->second];
  }

  void Add(const ocdbt::Entry& entry) {
    Spend(sizeof(StoredChunk) + 2 * entry.key.size() + entry.value.size());
    const size_t slash = entry.key.rfind('/');
    if (entry.key.ends_with(kZarrDocumentKey) || slash == std::string_view::npos) {
      throw Error(Code::kUnsupported,
                  "of Orbax's own layouts, only the default is read: OCDBT with Zarr v2");
    }
    StoredArray& array = ArrayNamed(entry.key.substr(0, slash));
    if (entry.key.ends_with(kZarr2DocumentKey)) {
      std::vector<std::string>& documents = checkpoint_.index.documents;
      const std::string_view text =
          entry.is_inline() ? entry.value : AsText(ReadNode(entry.location));
      if (text.size() > kMaxZarrDocumentBytes)
        throw Corrupt("the index has a .zarray that is too large");
      if (documents.empty() || documents.back() != text) documents.emplace_back(text);
      array.document = static_cast<uint32_t>(documents.size() - 1);
      ++described_;
      return;
    }
    StoredChunk chunk{.coordinates = std::string(entry.key.substr(slash))};
    std::ranges::replace(chunk.coordinates, '.', '/');
    chunk.file = entry.is_inline() ? 0 : FileOf(entry.location);
    chunk.offset = entry.is_inline() ? inline_chunks_.size() : entry.location.offset;
    chunk.length =
        static_cast<uint32_t>(entry.is_inline() ? entry.value.size() : entry.location.length);
    inline_chunks_ += entry.value;
    array.chunks.push_back(std::move(chunk));
  }

  Storage& storage_;
  const std::string directory_;
  OpenCheckpoint checkpoint_;
  std::map<std::string, uint32_t> file_numbers_;
  std::map<std::string, size_t> array_numbers_;
  std::deque<std::string> nodes_;
  std::string inline_chunks_;
  size_t described_ = 0;
  size_t kept_bytes_ = 0;
};

}  // namespace

OpenCheckpoint ReadOrbaxCheckpoint(Storage& storage, const std::string& directory) {
  return OrbaxLoader(storage, directory).Load();
}

}  // namespace tensorkeep
