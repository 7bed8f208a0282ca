#include "format/notices.h"

#include "codec/crc32c.h"
#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr size_t kMaxNoticeBytes = 16 * kMiB;

std::string ChecksumOf(std::string_view text) { return Hex(Crc32c(AsBytes(text))); }

std::string WithChecksum(std::string_view text) {
  return Concat(text, "\n", ChecksumOf(text), "\n");
}

}  // namespace

std::string EncodeNotice(std::string_view text) {
  std::string contents = WithChecksum(text);
  if (contents.size() <= kMaxNoticeBytes) return contents;
  throw Error(Code::kLimit,
              Concat("that takes ", contents.size(), " bytes; the limit is ", kMaxNoticeBytes));
}

std::optional<std::string> ReadNotice(Source& source, const std::string& path) {
  const std::unique_ptr<File> file = source.Open(path, Caching::kCached);
  if (!file) return std::nullopt;
  if (file->size() > kMaxNoticeBytes) return "";
  const std::string contents = ReadStart(*file, file->size());
  const std::string text = contents.substr(0, contents.rfind('\n', contents.size() - 2));
  return contents == WithChecksum(text) ? text : "";
}

std::string LateMetricsName(std::string_view text) {
  return Concat(kLateMetricsPrefix, ChecksumOf(text));
}

LateMetrics ReadLateMetrics(Source& source, const std::string& step,
                            const std::vector<std::string>& names) {
  LateMetrics all;
  for (const std::string& name : names) {
    // A longer name is that of a file which is still being written.
    if (!name.starts_with(kLateMetricsPrefix) || name.size() != LateMetricsName("").size())
      continue;
    if (std::optional<std::string> text = ReadNotice(source, JoinPath(step, name)))
      all.emplace(name, std::move(*text));
  }
  return all;
}

}  // namespace tensorkeep
