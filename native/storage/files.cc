#include "storage/files.h"

#include <algorithm>

#include "base/error.h"
#include "base/random_id.h"
#include "system/pages.h"

namespace tensorkeep {

std::string JoinPath(std::string_view directory, std::string_view name) {
  return Concat(directory, directory.ends_with('/') ? "" : "/", name);
}

std::string ParentOf(std::string_view path) {
  return std::string(path.substr(0, std::max<size_t>(path.rfind('/'), 1)));
}

std::string NameOf(std::string_view path) { return std::string(path.substr(path.rfind('/') + 1)); }

std::string StorageNameOf(std::string_view path) {
  if (path.starts_with('/')) return "";
  return std::string(path.substr(0, path.find('/', path.find("://") + 3)));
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
  const Pages pages(kMiB);
  if (pages.bytes().empty()) throw std::bad_alloc();
  for (uint64_t offset = 0; offset < size;) {
    const size_t part = from.ReadSome(offset, pages.bytes());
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

void WriteDurably(Sink& sink, const std::string& path, Bytes bytes) {
  const std::unique_ptr<File> file = sink.Create(path, Caching::kCached);
  WriteAll(*file, 0, bytes);
  file->SyncAndClose();
}

void MakeDirectories(FileSystem& disk, const std::string& path) {
  if (disk.Stat(path).exists()) return;
  const std::string parent = ParentOf(path);
  MakeDirectories(disk, parent);
  disk.MakeDirectory(path, 0777);
  disk.SyncDirectory(parent);
}

void RemoveTree(FileSystem& disk, const std::string& path) {
  const FileInfo info = disk.Stat(path);
  if (!info.exists()) return;
  if (info.kind == FileInfo::Kind::kDirectory) {
    for (const std::string& name : disk.List(path)) RemoveTree(disk, JoinPath(path, name));
  }
  disk.Remove(path, info.kind);
}

std::unique_ptr<File> CreateSpillFile(FileSystem& disk, const std::string& directory) {
  const std::string path = JoinPath(directory, Concat("tensorkeep-spill-", RandomId()));
  std::unique_ptr<File> file = disk.Create(path, Caching::kCached);
  disk.Remove(path, FileInfo::Kind::kOther);
  return file;
}

}  // namespace tensorkeep
