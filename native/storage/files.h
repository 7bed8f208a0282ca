#pragma once

#include <cerrno>
#include <functional>
#include <optional>
#include <string>

#include "base/error.h"
#include "storage/file_system.h"

// Whole operations, made of the seam's single calls.
namespace tensorkeep {

std::string JoinPath(std::string_view directory, std::string_view name);
// Like JoinPath, but a part that is "" is left out.
std::string JoinNonEmpty(std::string_view directory, std::string_view name);
std::string ParentOf(std::string_view path);  // A root is its own.
std::string NameOf(std::string_view path);

// How a local path begins: "/", or on Windows "C:/" or "//host/share/". Empty for a URL.
std::string_view RootOf(std::string_view path);

// A text that is equal for all spellings that a file system may take for one resolved path, such as
// `Run` and `run` on macOS and Windows. Different paths may share it too.
std::string FoldedPath(std::string_view path);

inline bool IsLocal(std::string_view path) { return !RootOf(path).empty(); }

// What tells one storage from another: "s3://bucket" for a URL in that bucket, and the name of its
// Mount for a local path.
std::string StorageNameOf(std::string_view path);

// How many calls on the storage of a path should be under way at once, at least. A server is far
// away, and limits the rate of each connection.
size_t MinParallelCalls(std::string_view path);

// Whether an entry is no part of what a directory holds, but one of our scratch files, or the
// `lost+found` of a volume.
bool IsHousekeeping(std::string_view name);

// Whether an entry was left by a file browser or an NFS client, so that nobody would miss it.
bool IsLitter(std::string_view name);

void WriteAll(File& file, uint64_t offset, Bytes bytes);
void WriteAndClose(File& file, Bytes bytes);

// Fills `into`, or as much of it as the file holds, and returns how much that was.
size_t ReadAll(File& file, uint64_t offset, MutableBytes into);

// Writes the first `size` bytes of `from` to a new file, and makes that durable. `name` is for
// errors.
void CopyDurably(File& from, uint64_t size, File& to, std::string_view name);

// Nothing if there is no such file. Throws kLimit if it is larger than `limit`.
std::optional<std::string> ReadTextFile(Source& source, const std::string& path, size_t limit);

// The first `size` bytes, or all if there are fewer.
std::string ReadStart(File& file, size_t size);

// Creates a file with durable contents.
void WriteDurably(Sink& sink, const std::string& path, Bytes bytes);

// Creates a directory and any missing ancestors, with durable names. `readers` limits the
// directory itself, if it is new.
void MakeDirectories(FileSystem& disk, const std::string& path, const Readers& readers = {});

// Whether an errno says that the file system has no such operation.
bool IsNotSupported(int error);

// Whether a rename or an exchange has failed because that thing cannot be renamed, now or later.
bool IsRenameRefused(FileSystem& disk, const Error& error);

// kBlocked is where FileSystem::Rename returns false.
enum class Renamed { kDone, kBlocked, kRefused };
Renamed TryToRename(FileSystem& disk, const std::string& from, const std::string& to);

// Has `fill` write the new file `temporary`, which then takes the place of `path` in one step.
void ReplaceThrough(FileSystem& disk, const std::string& temporary, const std::string& path,
                    const std::function<void(File&)>& fill);

// How long a virus scanner or an indexer is given to close a file.
inline constexpr std::chrono::milliseconds kBriefWait{2000};

// One round of WhileBusy, which has caught `error`. Returns how long it has paused.
std::chrono::milliseconds PauseOrThrow(FileSystem& disk, const Error& error,
                                       std::chrono::milliseconds waited,
                                       std::chrono::milliseconds limit);

// Repeats `call` while an open file is in its way. After `limit`, throws kTimeout with EBUSY.
template <typename Call>
auto WhileBusy(FileSystem& disk, std::chrono::milliseconds limit, Call call) {
  for (std::chrono::milliseconds waited{0};;) {
    try {
      return call();
    } catch (const Error& error) {
      waited += PauseOrThrow(disk, error, waited, limit);
    }
  }
}

// Whether WhileBusy has given up.
inline bool IsHeldOpen(const Error& error) {
  return error.code() == Code::kTimeout && error.system_error() == EBUSY;
}

// Removes whatever is at the path. Never follows a symbolic link. A `known` kind saves a look.
void RemoveTree(FileSystem& disk, const std::string& path,
                std::optional<FileInfo::Kind> known = std::nullopt);

// A file in `directory` with no name, so that it goes away with the process.
std::unique_ptr<File> CreateSpillFile(FileSystem& disk, const std::string& directory);

}  // namespace tensorkeep
