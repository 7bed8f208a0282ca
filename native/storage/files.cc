#include "storage/files.h"

#include <algorithm>

#include "base/error.h"

namespace tensorkeep {

std::string JoinPath(std::string_view directory, std::string_view name) {
  return Concat(directory, directory.ends_with('/') ? "" : "/", name);
}

std::string ParentOf(std::string_view path) {
  return std::string(path.substr(0, std::max<size_t>(path.rfind('/'), 1)));
}

std::string NameOf(std::string_view path) { return std::string(path.substr(path.rfind('/') + 1)); }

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

std::optional<std::string> ReadTextFile(Storage& storage, const std::string& path, size_t limit) {
  const std::unique_ptr<File> file = storage.Open(path, Caching::kCached);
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

void WriteDurably(Storage& storage, const std::string& path, Bytes bytes) {
  const std::unique_ptr<File> file = storage.Create(path, Caching::kCached);
  WriteAll(*file, 0, bytes);
  file->SyncAndClose();
}

void MakeDirectories(Storage& storage, const std::string& path) {
  if (storage.Stat(path).exists()) return;
  const std::string parent = ParentOf(path);
  MakeDirectories(storage, parent);
  storage.MakeDirectory(path, 0777);
  storage.SyncDirectory(parent);
}

void RemoveTree(Storage& storage, const std::string& path) {
  const FileInfo info = storage.Stat(path);
  if (!info.exists()) return;
  if (info.kind == FileInfo::Kind::kDirectory) {
    for (const std::string& name : storage.List(path)) RemoveTree(storage, JoinPath(path, name));
  }
  storage.Remove(path, info.kind);
}

}  // namespace tensorkeep
