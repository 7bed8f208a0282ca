#include "format/seal.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "codec/crc32c.h"
#include "format/layout.h"

namespace tensorkeep {
namespace {

constexpr size_t kChecksumDigits = 8;
constexpr std::string_view kInherited = "inherited";

bool IsPlainCharacter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
         c == '-' || c == '.';
}

SealedFile DecodeEntry(std::string_view entry) {
  SealedFile file{.name = std::string(TakeUntil(entry, ':'))};
  if (!StaysInside(file.name))
    throw Corrupt("it lists a name that is not a file of the checkpoint");
  const std::optional<uint64_t> size = ParseNumber(TakeUntil(entry, ':'));
  file.inherited = entry == kInherited;
  if (file.inherited) entry = "";
  const std::optional<uint64_t> checksum = ParseNumber(entry, 16);
  if (!size || (!entry.empty() && (!checksum || entry.size() != kChecksumDigits))) {
    throw Corrupt("its entry for ", file.name, " is malformed");
  }
  file.size = *size;
  if (checksum) file.checksum = static_cast<uint32_t>(*checksum);
  return file;
}

}  // namespace

bool StaysInside(std::string_view name) {
  if (name.empty() || name.size() > 255 || name.ends_with('/')) return false;
  while (!name.empty()) {
    const std::string_view part = TakeUntil(name, '/');
    if (part.empty() || part[0] == '.' || !std::ranges::all_of(part, IsPlainCharacter))
      return false;
  }
  return true;
}

std::string EncodeSeal(const std::vector<SealedFile>& files) {
  std::string text = Concat(kSealMagic, kFormatVersion, " ");
  for (const SealedFile& file : files) {
    text += Concat(file.name, ":", file.size);
    if (file.checksum) text += Concat(":", Hex(*file.checksum));
    if (file.inherited) text += Concat(":", kInherited);
    text += " ";
  }
  return text + Hex(Crc32c(AsBytes(text)));
}

std::vector<SealedFile> DecodeSeal(std::string_view text) {
  text = WithoutEditorMarks(text);
  if (text.size() < kSealMagic.size() + kChecksumDigits) throw Corrupt("it is cut short");
  std::string_view body = text.substr(0, text.size() - kChecksumDigits);
  if (!body.starts_with(kSealMagic) || text.substr(body.size()) != Hex(Crc32c(AsBytes(body)))) {
    throw Corrupt("it does not match its own checksum");
  }
  body.remove_prefix(kSealMagic.size());
  const std::optional<uint64_t> version = ParseNumber(TakeUntil(body, ' '));
  if (!version || *version == 0) throw Corrupt("it states no format version");
  if (*version > kFormatVersion) {
    throw Error(Code::kUnsupported,
                Concat("the checkpoint has format version ", *version,
                       " and this release reads up to ", kFormatVersion, "; upgrade tensorkeep"));
  }
  std::vector<SealedFile> files;
  std::set<std::string> names;
  while (!body.empty()) {
    files.push_back(DecodeEntry(TakeUntil(body, ' ')));
    if (!names.insert(files.back().name).second) {
      throw Corrupt("it lists ", files.back().name, " twice");
    }
  }
  return files;
}

std::string_view WithoutEditorMarks(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  if (text.ends_with('\n')) text.remove_suffix(text.ends_with("\r\n") ? 2 : 1);
  return text;
}

}  // namespace tensorkeep
