#pragma once

#include <string>
#include <string_view>

// The engine writes a path of Windows as `C:/a/b` or `//host/share/a`, in UTF-8.
namespace tensorkeep {

// The path as `\\?\C:\a\b`, which may be 32,767 characters long, and in which no name is a
// device's. Empty if a name has a `\` or a `:` in it or is `..`: one that a checkpoint gives could
// otherwise lead out of its directory, or into a hidden stream.
std::wstring ToWin32Path(std::string_view path);

// Takes the same form, and also a link's target, which may be relative.
std::string FromWin32Path(std::wstring_view path);

}  // namespace tensorkeep
