#pragma once

#include <optional>
#include <string>

#include "storage/source.h"

namespace tensorkeep {

// Readers says who besides the owner may read a file, by its mode and its group. By default
// everyone may, and the umask alone decides.
struct Readers {
  // The readers of the file or directory at a path, through symbolic links. Everyone, if the path
  // is absent or a URL.
  static Readers Of(Source& source, const std::string& path);

  // The users who may read everything at and below a path.
  static Readers OfTree(Source& source, const std::string& path);

  // The users who are among both.
  Readers operator&(const Readers& other) const;

  bool is_everyone() const { return group && others; }

  // The bits that a mode may have.
  uint32_t mask() const { return 0700U | (group ? 070U : 0U) | (others ? 07U : 0U); }

  bool group = true;
  bool others = true;
  std::optional<uint32_t> group_id;  // Set if the group and the others differ.
};

}  // namespace tensorkeep
