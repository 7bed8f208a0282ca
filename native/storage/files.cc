#include "storage/files.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/random_id.h"
#include "storage/mounts.h"
#include "storage/service_store.h"
#include "system/pages.h"

namespace tensorkeep {

std::string JoinPath(std::string_view directory, std::string_view name) {
  return Concat(directory, directory.ends_with('/') ? "" : "/", name);
}

std::string JoinNonEmpty(std::string_view directory, std::string_view name) {
  return directory.empty() || name.empty() ? Concat(directory, name) : JoinPath(directory, name);
}

std::string ParentOf(std::string_view path) {
  return std::string(path.substr(0, std::max(path.rfind('/'), RootOf(path).size())));
}

std::string NameOf(std::string_view path) { return std::string(path.substr(path.rfind('/') + 1)); }

std::string_view RootOf(std::string_view path) {
  if (path.starts_with("//")) {
    const size_t share = std::min(path.find('/', 2), path.size());
    return path.substr(0, std::min(path.find('/', share + 1), path.size() - 1) + 1);
  }
  if (path.starts_with('/')) return path.substr(0, 1);
  return path.substr(0, path.size() >= 3 && path.substr(1, 2) == ":/" ? 3 : 0);
}

std::string FoldedPath(std::string_view path) {
  std::string name = NameOf(path);
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
#if defined(__APPLE__) || defined(_WIN32)
  // Only the volume knows which other letters it takes for the same, so all such names count as
  // one.
  if (std::ranges::any_of(name, [](char letter) { return (letter & 0x80) != 0; })) name = "?";
#endif
  return JoinPath(ParentOf(path), name);
}

std::string StorageNameOf(std::string_view path) {
  if (IsLocal(path)) return MountOf(std::string(path)).name;
  return std::string(path.substr(0, path.find('/', path.find("://") + 3)));
}

size_t MinParallelCalls(std::string_view path) {
  const size_t end = path.find("://");
  if (end == std::string_view::npos) return 0;
  const std::string_view scheme = path.substr(0, end);
  return scheme == "remote" || std::ranges::count(kStoreSchemes, scheme) > 0
             ? std::clamp<size_t>(MaxConnectionsOf(scheme), 16, 256)
             : 0;
}

bool IsHousekeeping(std::string_view name) {
  return name == "lost+found" || name == "System Volume Information" || name == "$RECYCLE.BIN" ||
         (name.starts_with('.') && name.find(".tensorkeep-") != std::string_view::npos);
}

bool IsLitter(std::string_view name) {
  // NFS gives a file that is removed while it is open such a name, with a long number.
  const bool is_nfs_remnant = name.starts_with(".nfs") && ParseNumber(name.substr(4, 12), 16);
  return name == ".DS_Store" || name == "Thumbs.db" || name == "desktop.ini" ||
         name.starts_with("._") || is_nfs_remnant;
}

void WriteAll(File& file, uint64_t offset, Bytes bytes) {
  for (size_t done = 0; done < bytes.size();) {
    done += file.WriteSome(offset + done, bytes.subspan(done));
  }
}

size_t ReadAll(File& file, uint64_t offset, MutableBytes into) {
  size_t done = 0;
  // Asking for more at the known end would be an unaligned direct read.
  while (done < into.size() && offset + done < file.size()) {
    const size_t more = file.ReadSome(offset + done, into.subspan(done));
    if (more == 0) break;
    done += more;
  }
  return done;
}

void CopyDurably(File& from, uint64_t size, File& to, std::string_view name) {
  to.ExpectAtMost(size);
  const Pages pages(kMiB);
  if (pages.bytes().empty()) throw std::bad_alloc();
  for (uint64_t offset = 0; offset < size;) {
    const size_t part = std::min<uint64_t>(from.ReadSome(offset, pages.bytes()), size - offset);
    if (part == 0) throw Corrupt(name, " was cut short while it was being copied");
    WriteAll(to, offset, pages.bytes().first(part));
    offset += part;
  }
  to.SyncAndClose();
}

std::optional<std::string> ReadTextFile(Source& source, const std::string& path, size_t limit) {
  const std::unique_ptr<File> file = source.Open(path, Caching::kCached);
  if (!file) return std::nullopt;
  if (file->size() > limit)
    throw Error(Code::kLimit, Concat(path, " is larger than the limit of ", limit, " bytes"));
  return ReadStart(*file, file->size());
}

std::string ReadStart(File& file, size_t size) {
  std::string text(std::min<uint64_t>(size, file.size()), '\0');
  text.resize(ReadAll(file, 0, AsMutableBytes(text)));
  return text;
}

void WriteAndClose(File& file, Bytes bytes) {
  WriteAll(file, 0, bytes);
  file.SyncAndClose();
}

void WriteDurably(Sink& sink, const std::string& path, Bytes bytes) {
  WriteAndClose(*sink.Create(path, Caching::kCached), bytes);
}

void FileSystem::MakeSubdirectory(const std::string& path) {
  MakeDirectory(path, Stat(ParentOf(path)).permissions | 0700);
}

void MakeDirectories(FileSystem& disk, const std::string& path, const Readers& readers) {
  if (disk.Stat(path).exists()) return;
  const std::string parent = ParentOf(path);
  if (parent == path) throw SystemError(ENOENT, "find the drive", path);
  MakeDirectories(disk, parent);
  if (disk.MakeDirectory(path, readers.mask())) disk.Restrict(path, readers);
  disk.SyncDirectory(parent);
}

bool IsNotSupported(int error) {
  constexpr int kKernelNotSupported = 524;  // Linux's own ENOTSUPP, which some drivers let out.
  // The second and the third differ on macOS.
  constexpr std::array kErrors = {ENOSYS, ENOTSUP, EOPNOTSUPP, kKernelNotSupported};
  return std::ranges::find(kErrors, error) != kErrors.end();
}

bool IsRenameRefused(FileSystem& disk, const Error& error) {
  switch (error.system_error()) {
    case EXDEV:   // overlayfs, for a directory of a lower layer.
    case EPERM:   // What rename(2) documents for a file system without it.
    case EMFILE:  // gcsfuse, for a directory with more files than its --rename-dir-limit.
      return true;
    case EBUSY:  // A mount point; but on Windows, an open file.
      return !disk.open_files_block_renames();
    default:
      return IsNotSupported(error.system_error());
  }
}

Renamed TryToRename(FileSystem& disk, const std::string& from, const std::string& to) {
  try {
    return WhileBusy(disk, kBriefWait, [&] { return disk.Rename(from, to); }) ? Renamed::kDone
                                                                              : Renamed::kBlocked;
  } catch (const Error& error) {
    if (!IsRenameRefused(disk, error)) throw;
    return Renamed::kRefused;
  }
}

void ReplaceThrough(FileSystem& disk, const std::string& temporary, const std::string& path,
                    const std::function<void(File&)>& fill) {
  fill(*disk.Create(temporary, Caching::kCached));
  const Renamed renamed = TryToRename(disk, temporary, path);
  if (renamed == Renamed::kBlocked)
    throw SystemError(disk.Stat(temporary).exists() ? EEXIST : ENOENT, "replace", path);
  if (renamed == Renamed::kRefused) {
    // What renames not even files is a mounted store, which shows a file only once it is closed.
    fill(*disk.CreateOrTruncate(path));
    disk.Remove(temporary, FileInfo::Kind::kOther);
  }
}

std::chrono::milliseconds PauseOrThrow(FileSystem& disk, const Error& error,
                                       std::chrono::milliseconds waited,
                                       std::chrono::milliseconds limit) {
  using std::chrono::milliseconds;
  if (error.system_error() != EBUSY || !disk.open_files_block_renames() || IsHeldOpen(error))
    throw error;
  if (waited >= limit) {
    throw Error(Code::kTimeout,
                Concat(error.what(), "; after ", limit.count() / 1000,
                       " s, this program or another still has a file open there"),
                EBUSY);
  }
  const milliseconds pause = std::clamp(waited / 2, milliseconds(1), milliseconds(100));
  disk.WaitForOpenFiles(pause);
  return pause;
}

void RemoveTree(FileSystem& disk, const std::string& path, std::optional<FileInfo::Kind> known) {
  const FileInfo::Kind kind = known ? *known : disk.Stat(path).kind;
  if (kind == FileInfo::Kind::kAbsent) return;
  if (kind == FileInfo::Kind::kDirectory) {
    for (const Source::Entry& entry : disk.ListEntries(path))
      RemoveTree(disk, JoinPath(path, entry.name), entry.kind);
  }
  WhileBusy(disk, kBriefWait, [&] { disk.Remove(path, kind); });
}

std::unique_ptr<File> CreateSpillFile(FileSystem& disk, const std::string& directory) {
  const std::string path = JoinPath(directory, Concat("tensorkeep-spill-", RandomId()));
  std::unique_ptr<File> file = disk.Create(path, Caching::kCached);
  RemoveTree(disk, path);
  return file;
}

}  // namespace tensorkeep
