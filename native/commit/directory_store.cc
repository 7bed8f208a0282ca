#include "commit/directory_store.h"

#include "base/random_id.h"
#include "commit/store_scratch.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// A file on its way to its name.
constexpr std::string_view kTemporaryRole = ".tmp";
// Files have no place for the name of their writer, so that is kept in a file of the root.
constexpr std::string_view kWriterRole = ".writer";

// No lease lapses while it is in use, so none needs renewing.
constexpr std::chrono::hours kEndlessLease{24 * 365};

std::string NewName(const std::string& directory, std::string_view role) {
  return StoreScratch{directory, RandomId()}.Name(role);
}

bool HasRole(std::string_view name, std::string_view role) {
  return name.starts_with(".tensorkeep-") && name.ends_with(role);
}

bool IsObjectName(const std::string& name) {
  return !IsHousekeeping(name) || StoreScratch::Of("/" + name).has_value();
}

// Children come before their directory.
void ForEachDirectory(FileSystem& disk, const std::string& directory,
                      const std::function<void(const std::string&)>& visit) {
  for (const std::string& name : disk.List(directory)) {
    const std::string path = JoinPath(directory, name);
    if (IsObjectName(name) && disk.Stat(path).kind == FileInfo::Kind::kDirectory)
      ForEachDirectory(disk, path, visit);
  }
  visit(directory);
}

Error NoUploads(const std::string& url) {
  return {Code::kUnsupported, Concat(url, " cannot be written in parts")};
}

}  // namespace

std::vector<std::string> DirectoryStore::FilesBelow(FileSystem& disk,
                                                    const std::string& directory) {
  std::vector<std::string> files;
  for (const std::string& name : disk.List(directory)) {
    const std::string path = JoinPath(directory, name);
    if (!IsObjectName(name)) continue;
    if (disk.Stat(path).kind != FileInfo::Kind::kDirectory) {
      files.push_back(name);
      continue;
    }
    for (const std::string& inner : FilesBelow(disk, path)) files.push_back(JoinPath(name, inner));
  }
  return files;
}

void DirectoryStore::Import(const std::string& file, const std::string& url) {
  MakeDirectories(disk_, ParentOf(url));
  if (!disk_.Link(file, url) && TryToRename(disk_, file, url) != Renamed::kDone) {
    const std::unique_ptr<File> from = disk_.Open(file, Caching::kCached);
    if (!from) throw Error(Code::kIo, Concat(file, " was removed while it was being written"));
    CopyDurably(*from, from->size(), *disk_.Create(url, Caching::kCached), file);
  }
  disk_.SyncDirectory(ParentOf(url));
}

void DirectoryStore::SyncAll() {
  ForEachDirectory(disk_, root_, [&](const std::string& path) { disk_.SyncDirectory(path); });
}

void DirectoryStore::Tidy() {
  ForEachDirectory(disk_, root_, [&](const std::string& directory) {
    size_t left = 0;
    for (const std::string& name : disk_.List(directory)) {
      if (HasRole(name, kTemporaryRole) || HasRole(name, kWriterRole)) {
        disk_.Remove(JoinPath(directory, name), FileInfo::Kind::kOther);
      } else {
        ++left;
      }
    }
    if (left == 0 && directory != root_) {
      disk_.Remove(directory, FileInfo::Kind::kDirectory);
    } else {
      disk_.SyncDirectory(directory);
    }
  });
}

std::optional<ObjectInfo> DirectoryStore::Describe(const std::string& url) {
  if (!url.starts_with(JoinPath(root_, ""))) return std::nullopt;
  const FileInfo info = disk_.Stat(url);
  if (info.kind != FileInfo::Kind::kOther) return std::nullopt;
  const MutexLock lock(mutex_);
  return ObjectInfo{.url = url,
                    .size = info.size,
                    .etag = Concat(info.id, "-", info.size, "-", info.modified_ns),
                    .age = (writers_.contains(url) ? 0 : 2) * kEndlessLease};
}

std::optional<ObjectInfo> DirectoryStore::Head(const std::string& url) {
  if (const MutexLock lock(mutex_); failed_sync_) throw Error(*failed_sync_);
  std::optional<ObjectInfo> object = Describe(url);
  if (object) object->writer = WriterOf(url);
  return object;
}

std::optional<ObjectInfo> DirectoryStore::Get(const std::string& url, uint64_t offset,
                                              MutableBytes into) {
  const std::unique_ptr<File> file = disk_.Open(url, Caching::kCached);
  if (!file) return std::nullopt;
  ReadAll(*file, offset, into);
  return Describe(url);
}

bool DirectoryStore::Meets(const std::string& url, const std::optional<std::string>& if_etag) {
  return !if_etag || Describe(url).value_or(ObjectInfo()).etag == *if_etag;
}

ObjectStore::PutResult DirectoryStore::Put(const std::string& url, Bytes bytes,
                                           const PutOptions& options) {
  if (!Meets(url, options.if_etag)) return {};
  RecordWriter(url, options.writer, bytes);
  Replace(url, options.writer, [&](File& file) {
    WriteAll(file, 0, bytes);
    file.SyncAndClose();
  });
  return {.written = true};
}

ObjectStore::PutResult DirectoryStore::Copy(const std::string& from, uint64_t size,
                                            const std::string& to, const PutOptions& options) {
  const std::unique_ptr<File> source = disk_.Open(from, Caching::kCached);
  if (!source || !Meets(to, options.if_etag)) return {};
  RecordWriter(to, options.writer, {});
  Replace(to, options.writer, [&](File& file) { CopyDurably(*source, size, file, from); });
  return {.written = true};
}

void DirectoryStore::Replace(const std::string& url, const std::string& writer, const Fill& fill) {
  const std::string directory = ParentOf(url);
  MakeDirectories(disk_, directory);
  ReplaceThrough(disk_, NewName(directory, kTemporaryRole), url, fill);
  try {
    disk_.SyncDirectory(directory);
  } catch (const Error& error) {
    const MutexLock lock(mutex_);
    if (error.system_error() != ENOENT) failed_sync_ = error;  // Or the file is gone anyway.
    throw;
  }
  const MutexLock lock(mutex_);
  writers_[url] = writer;
}

// For the process that clears up if this one dies. It comes before the write, and so says only that
// the write may have happened. The marker's record has its text too, which settles that.
void DirectoryStore::RecordWriter(const std::string& url, const std::string& writer,
                                  Bytes contents) {
  if (writer.empty() || StoreScratch::Of(url)) return;
  const bool is_marker = url == JoinPath(root_, kSealFile);
  const std::string record =
      Concat(writer, "\n", url.substr(root_.size()), "\n", is_marker ? AsText(contents) : "");
  WriteDurably(disk_, NewName(root_, kWriterRole), AsBytes(record));
  disk_.SyncDirectory(root_);
}

std::string DirectoryStore::WriterOf(const std::string& url) {
  if (const MutexLock lock(mutex_); writers_.contains(url)) return writers_.at(url);
  const std::string marker = JoinPath(root_, kSealFile);
  const auto text_of = [&](const std::string& path) {
    return ReadTextFile(disk_, path, kMaxMetadataFileBytes);
  };
  // Beside a marker, another file may still be that of the checkpoint before.
  const std::optional<std::string> marker_text = text_of(marker);
  if (marker_text && url != marker) return "";
  for (const std::string& name : disk_.List(root_)) {
    if (!HasRole(name, kWriterRole)) continue;
    const std::string record = text_of(JoinPath(root_, name)).value_or("");
    std::string_view rest = record;
    const std::string_view writer = TakeUntil(rest, '\n');
    if (TakeUntil(rest, '\n') == url.substr(root_.size()) && rest == marker_text.value_or(""))
      return std::string(writer);
  }
  return "";
}

ObjectStore::Page DirectoryStore::List(const std::string& prefix, bool shallow,
                                       const std::string& /*page*/) {
  Page page;
  if (!prefix.starts_with(JoinPath(root_, ""))) return page;
  const auto add = [&](const std::string& url) {
    if (std::optional<ObjectInfo> object = Describe(url))
      page.objects.push_back(std::move(*object));
  };
  const std::string directory = ParentOf(prefix);
  for (const std::string& name : disk_.List(directory)) {
    const std::string path = JoinPath(directory, name);
    if (!path.starts_with(prefix) || !IsObjectName(name)) continue;
    if (disk_.Stat(path).kind != FileInfo::Kind::kDirectory) {
      add(path);
    } else if (shallow) {
      page.objects.push_back({.url = path + "/"});
    } else {
      for (const std::string& inner : FilesBelow(disk_, path)) add(JoinPath(path, inner));
    }
  }
  std::ranges::sort(page.objects, {}, &ObjectInfo::url);
  return page;
}

void DirectoryStore::Delete(const std::string& url, const std::string& if_etag) {
  const std::optional<ObjectInfo> object = Describe(url);
  if (!object || (!if_etag.empty() && object->etag != if_etag)) return;
  disk_.Remove(url, FileInfo::Kind::kOther);
  disk_.SyncDirectory(ParentOf(url));
}

std::chrono::milliseconds DirectoryStore::lease() { return kEndlessLease; }

std::string DirectoryStore::BeginUpload(const std::string& url) { throw NoUploads(url); }

std::string DirectoryStore::UploadPart(const std::string& url, const std::string& /*upload*/,
                                       size_t /*part*/, uint64_t /*offset*/, Bytes /*bytes*/,
                                       uint32_t /*crc32c*/) {
  throw NoUploads(url);
}

bool DirectoryStore::FinishUpload(const std::string& url, const std::string& /*upload*/,
                                  const std::vector<std::string>& /*receipts*/) {
  throw NoUploads(url);
}

}  // namespace tensorkeep
