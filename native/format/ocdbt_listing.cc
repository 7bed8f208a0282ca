#include "format/ocdbt_listing.h"

#include <map>

#include "base/error.h"
#include "format/layout.h"
#include "format/ocdbt.h"

namespace tensorkeep {
namespace {

class Lister {
 public:
  explicit Lister(FileSet& files) : files_(files) {
    listing_.files.push_back({std::string(kManifestFile)});
  }

  OcdbtListing List() {
    const uint64_t size = listing_.files[FileNamed(kManifestFile)].found.info.size;
    const Bytes manifest = ReadNode({kManifestFile, 0, size});
    try {
      ocdbt::ForEachEntry(
          manifest, [&](const ocdbt::Location& at) { return ReadNode(at); },
          [&](const ocdbt::Entry& entry) { Add(entry); });
    } catch (const Error& error) {
      throw error.InIfCorrupt(last_read_);
    }
    FileSet::Found& found = listing_.files[0].found;
    found.info = {.kind = FileInfo::Kind::kOther, .size = inline_values_.size()};
    found.number = files_.AddContents(listing_.files[0].name, std::move(inline_values_));
    return std::move(listing_);
  }

 private:
  void Spend(size_t bytes) {
    if (bytes > kGiB - kept_bytes_) throw Error(Code::kLimit, "its index takes more than 1 GiB");
    kept_bytes_ += bytes;
  }

  uint32_t FileNamed(std::string_view name) {
    const auto [known, is_new] = numbers_.try_emplace(std::string(name), listing_.files.size());
    if (is_new) {
      Spend(kKiB + 3 * name.size());
      listing_.files.push_back({known->first, files_.Add(known->first)});
    }
    return known->second;
  }

  Bytes ReadNode(const ocdbt::Location& at) {
    last_read_ = at.file;
    const auto [info, number] = listing_.files[FileNamed(at.file)].found;
    if (!info.exists()) throw Corrupt("the file is missing");
    if (at.offset > info.size || at.length > info.size - at.offset)
      throw Corrupt("the file is cut short");
    Spend(at.length);
    return AsBytes(nodes_.emplace_back(files_.Read(number, at.offset, at.length)));
  }

  void Add(const ocdbt::Entry& entry) {
    // About what a key costs JavaScript, which gets them all.
    Spend(256 + 4 * entry.key.size() + entry.value.size());
    if (entry.key.find('\0') != std::string_view::npos) throw Corrupt("a key has a NUL in it");
    listing_.keys.append(entry.key).push_back('\0');
    if (entry.is_inline()) {
      listing_.values.push_back({0, inline_values_.size(), entry.value.size()});
      inline_values_ += entry.value;
    } else {
      const ocdbt::Location& at = entry.location;
      listing_.values.push_back({FileNamed(at.file), at.offset, at.length});
    }
  }

  FileSet& files_;
  OcdbtListing listing_;
  std::map<std::string, uint32_t> numbers_;
  std::deque<std::string> nodes_;
  std::string inline_values_;
  std::string last_read_;
  size_t kept_bytes_ = 0;
};

}  // namespace

OcdbtListing ListOcdbt(FileSet& files) { return Lister(files).List(); }

}  // namespace tensorkeep
