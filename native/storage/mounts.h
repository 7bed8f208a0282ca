#pragma once

#include <string>

namespace tensorkeep {

// The file system that a local path lies on.
struct Mount {
  std::string name;  // A name that all paths on it have. Empty where the system does not tell.
  // Whether it is one of the kernel's own for disks and memory. Those answer at once, and keep a
  // removed file until it is closed.
  bool is_native = false;
  // Whether a file may be written in any order. Not on FUSE, where Mountpoint refuses that.
  bool takes_any_order = false;
  // Whether it is known to copy what is written, to memory or to a socket, also with direct I/O.
  bool copies_writes = false;
};

// Never waits for a server, so any thread may call it. It follows symbolic links only on native
// file systems: a path that enters another kind is taken to stay there, or in mounts below it.
Mount MountOf(const std::string& path);

}  // namespace tensorkeep
