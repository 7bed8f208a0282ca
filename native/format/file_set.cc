#include "format/file_set.h"

#include <algorithm>

#include "base/error.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

constexpr size_t kMaxOpenFiles = 32;
// Reading the header of a smaller file may well have brought all of it into the cache.
constexpr uint64_t kMinDirectBytes = kMiB;

class FileInMemory : public ReadOnlyFile {
 public:
  explicit FileInMemory(std::string bytes) : bytes_(std::move(bytes)) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    return bytes_.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  }
  uint64_t size() const override { return bytes_.size(); }
  Pages Map(uint64_t /*offset*/, size_t /*size*/) override { return {}; }

 private:
  std::string bytes_;
};

Error ChangedMeanwhile(std::string_view name) {
  return {Code::kIo, Concat(name, " changed while it was being read; try again")};
}

}  // namespace

std::string FileSet::PathOf(const std::string& name) const {
  if (name.starts_with('/') || name.find('\0') != std::string::npos ||
      Concat("/", name, "/").find("/../") != std::string::npos) {
    throw Corrupt("it names a file outside the checkpoint");
  }
  return JoinNonEmpty(directory_, name);
}

FileInfo FileSet::Look(const std::string& name) {
  const std::string real = source_.RealPath(PathOf(name));
  return real.empty() ? FileInfo() : source_.Stat(real);
}

FileSet::Found FileSet::Add(const std::string& name) {
  const FileInfo info = Look(name);
  const MutexLock lock(mutex_);
  entries_.push_back({name, info});
  return {info, static_cast<uint32_t>(entries_.size() - 1)};
}

std::vector<std::string> FileSet::List(const std::string& name) {
  return source_.List(PathOf(name));
}

uint32_t FileSet::AddPinned(const std::string& name, std::shared_ptr<File> file) {
  const MutexLock lock(mutex_);
  entries_.push_back({.name = name, .file = std::move(file), .is_pinned = true});
  return static_cast<uint32_t>(entries_.size() - 1);
}

bool FileSet::IsPinned(uint32_t number) {
  const MutexLock lock(mutex_);
  return number < entries_.size() && entries_[number].is_pinned;
}

uint32_t FileSet::AddContents(const std::string& name, std::string contents) {
  return AddPinned(name, std::make_shared<FileInMemory>(std::move(contents)));
}

std::shared_ptr<File> FileSet::Open(uint32_t number, Caching wanted) {
  MutexLock lock(mutex_);
  Entry& entry = entries_.at(number);  // Stays where it is, and only its open files ever change.
  const bool is_direct = wanted == Caching::kDirect && entry.info.size >= kMinDirectBytes;
  std::shared_ptr<File>& kept = is_direct ? entry.direct_file : entry.file;
  if (kept) return kept;
  if (entry.is_pinned) throw Corrupt("the file is missing");
  lock.Unlock();
  std::shared_ptr<File> file =
      source_.Open(PathOf(entry.name), is_direct ? direct_ : Caching::kCached);
  if (!file) throw Corrupt("the file is missing");
  const FileInfo now = Look(entry.name);
  if (now.id != entry.info.id || now.size != entry.info.size ||
      now.modified_ns != entry.info.modified_ns) {
    throw ChangedMeanwhile(entry.name);
  }
  std::shared_ptr<File> closed;
  lock.Lock();
  if (!kept) {
    kept = file;
    open_.push_back(&kept);
  }
  if (open_.size() > kMaxOpenFiles) {
    closed = std::move(*open_.front());
    open_.pop_front();
  }
  lock.Unlock();
  return file;
}

std::string FileSet::NameOf(uint32_t number) {
  const MutexLock lock(mutex_);
  return entries_.at(number).name;
}

void FileSet::CheckNotRewritten(uint32_t number, File& file) {
  MutexLock lock(mutex_);
  const Entry& entry = entries_.at(number);
  lock.Unlock();
  if (!entry.is_pinned && IsLocal(directory_) &&
      file.HasChangedSince(entry.info.size, entry.info.modified_ns))
    throw ChangedMeanwhile(entry.name);
}

Readers FileSet::ReadersOfFiles() {
  std::vector<std::string> names;
  MutexLock lock(mutex_);
  for (const Entry& entry : entries_) {
    const bool is_stored = dynamic_cast<FileInMemory*>(entry.file.get()) == nullptr;
    if (is_stored && entry.info.kind != FileInfo::Kind::kDirectory && !IsLitter(entry.name))
      names.push_back(entry.name);
  }
  lock.Unlock();
  Readers readers;
  for (const std::string& name : names) readers = readers & Readers::Of(source_, PathOf(name));
  return readers;
}

std::string FileSet::Read(uint32_t number, uint64_t offset, size_t length) {
  if (length == 0) return {};  // A pipe or a socket has no size, and cannot be opened as a file.
  const std::shared_ptr<File> file = Open(number, Caching::kCached);
  std::string bytes(std::min<uint64_t>(length, file->size() - std::min(offset, file->size())),
                    '\0');
  bytes.resize(ReadAll(*file, offset, AsMutableBytes(bytes)));
  return bytes;
}

}  // namespace tensorkeep
