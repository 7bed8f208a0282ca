#include "storage/win32_path.h"

#include <algorithm>

#include "base/text.h"
#include "storage/files.h"
#include "system/win32.h"

namespace tensorkeep {

std::wstring ToWin32Path(std::string_view path) {
  std::string_view root = RootOf(path);
  path.remove_prefix(root.size());
  if (root.ends_with('/')) root.remove_suffix(1);
  const bool is_prefixed = root.starts_with("//?/") || root.starts_with("//./");
  std::string text = is_prefixed              ? Concat("//?/", root.substr(4))
                     : root.starts_with("//") ? Concat("//?/UNC/", root.substr(2))
                                              : Concat("//?/", root);
  // Windows takes this form as it is, and drops no empty name or `.` itself.
  const size_t root_size = text.size();
  while (!path.empty()) {
    const std::string_view name = TakeUntil(path, '/');
    if (name == ".." || name.find_first_of("\\:") != std::string_view::npos) return {};
    if (!name.empty() && name != ".") text += Concat("/", name);
  }
  if (text.size() == root_size) text += '/';  // Without that, it would be the volume.
  std::ranges::replace(text, '/', '\\');
  return ToUtf16(text);
}

std::string FromWin32Path(std::wstring_view path) {
  std::string text = ToUtf8(path);
  std::ranges::replace(text, '\\', '/');
  if (!text.starts_with("//?/") && !text.starts_with("/\?\?/")) return text;
  text.erase(0, 4);
  if (text.starts_with("UNC/")) return text.replace(0, 3, "/");
  return text.find(':') == 1 ? text : Concat("//?/", text);
}

}  // namespace tensorkeep
