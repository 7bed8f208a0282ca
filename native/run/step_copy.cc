#include "run/step_copy.h"

#include <algorithm>

#include "format/layout.h"
#include "format/reader.h"
#include "storage/files.h"
#include "system/pages.h"

namespace tensorkeep {
namespace {

void RefuseToReplace(Source& /*source*/, const std::string& path,
                     const std::vector<std::string>& /*names*/, bool /*overwrite*/) {
  throw Taken(path, "exists already");
}

// Flax wrote each step as one file before it used Orbax.
const Artifact& StepFileArtifact() {
  static const Artifact* const artifact = new Artifact{RefuseToReplace, nullptr, "step"};
  return *artifact;
}

}  // namespace

void StepCopy::ExpectChecksums(const StepFiles& step) {
  if (const std::optional<Error>& damage = step.damage ? step.damage : step.loss)
    throw damage->In(Concat(from_.path, " is damaged"));
  if (!step.is_sealed) return;
  ExpectChecksumsOf("");
  for (const auto& [item, names] : step.inner_names) {
    if (std::ranges::find(names, kTreeFile) != names.end()) ExpectChecksumsOf(item);
  }
}

void StepCopy::ExpectChecksumsOf(const std::string& directory) {
  const std::string path = JoinNonEmpty(from_.path, directory);
  const OpenCheckpoint checkpoint = ReadCheckpoint(from_.repository, path);
  for (const Damage& damage : checkpoint.damage) throw damage.error.In(JoinPath(path, damage.file));
  for (const StoredChunk& chunk : checkpoint.index.chunks) {
    CheckedFile::AddChunk(ranges_[JoinNonEmpty(directory, checkpoint.files->NameOf(chunk.file))],
                          chunk.offset, chunk.length, chunk.checksum.value_or(0), chunk.padding);
  }
}

std::vector<std::string> StepCopy::Begin() {
  is_file_ = from_.repository.Open(from_.path, Caching::kCached) != nullptr;
  transaction_ = to_.repository.NewTransaction(
      to_.path, {.sole_writer = true,
                 .artifact = is_file_ ? &StepFileArtifact() : &CheckpointArtifact(),
                 .readers = Readers::Of(from_.repository, ParentOf(from_.path)) &
                            Readers::OfTree(from_.repository, from_.path),
                 .fence = to_.fence});
  transaction_->Begin();
  if (is_file_) return {std::string(StepFileArtifact().file_name)};
  std::vector<std::string> names;
  ListFiles("", names);
  // Orbax may leave the seal out on a disk.
  if (std::ranges::find(names, kSealFile) == names.end()) transaction_->MarkComplete();
  return names;
}

void StepCopy::ListFiles(const std::string& directory, std::vector<std::string>& names) {
  Source& source = from_.repository;
  const std::string path = JoinNonEmpty(from_.path, directory);
  directories_.push_back(JoinPath(transaction_->directory(), directory));
  for (const std::string& entry : source.List(path)) {
    const std::string name = JoinNonEmpty(directory, entry);
    const std::string real = source.RealPath(JoinPath(from_.path, name));
    const FileInfo info = real.empty() ? FileInfo() : source.Stat(real);
    if (!info.exists() && !IsLocal(path)) continue;  // A prefix with no objects.
    if (info.kind != FileInfo::Kind::kDirectory) {
      names.push_back(name);
      continue;
    }
    to_.repository.sink().MakeSubdirectory(JoinPath(transaction_->directory(), name));
    ListFiles(name, names);
  }
}

void StepCopy::CopyFile(const std::string& name, MutableBytes buffer) const {
  Copy(from_.repository, is_file_ ? from_.path : JoinPath(from_.path, name), name, buffer);
}

void StepCopy::CopyFileFrom(Source& source, const std::string& path, const std::string& name,
                            MutableBytes buffer) const {
  to_.repository.sink().Remove(JoinPath(transaction_->directory(), name), FileInfo::Kind::kOther);
  Copy(source, path, name, buffer);
}

bool StepCopy::InheritFile(const std::string& earlier_step, const std::string& name) const {
  if (!HasChecksums(name)) return false;
  Sink& sink = to_.repository.sink();
  const std::string earlier = JoinPath(earlier_step, name);
  const std::string target = JoinPath(transaction_->directory(), name);
  const std::unique_ptr<File> copy = to_.repository.Open(earlier, Caching::kDirect);
  if (!copy || copy->size() != from_.repository.Stat(JoinPath(from_.path, name)).size) return false;
  if (sink.copies_remotely()) return sink.CopyRemotely(earlier, copy->size(), target);
  if (!sink.Link(to_.repository.RealPath(earlier), target)) return false;
  try {
    const Pages buffer(CheckedFile::kBufferBytes);
    CheckedFile(*copy, ranges_.at(name), earlier).CheckAll(buffer.bytes());
    return true;
  } catch (const Error&) {
    sink.Remove(target, FileInfo::Kind::kOther);
    return false;
  }
}

void StepCopy::Copy(Source& source, const std::string& path, const std::string& name,
                    MutableBytes buffer) const {
  const auto ranges = ranges_.find(name);
  const bool is_checked = ranges != ranges_.end();
  // Metadata comes from the cache, since those are the bytes that ExpectChecksums has checked.
  const std::unique_ptr<File> from =
      source.Open(path, is_checked || ranges_.empty() ? Caching::kDirect : Caching::kCached);
  if (!from) throw Error(Code::kNotFound, Concat(path, " is gone, or is not a file"));
  const std::unique_ptr<File> to =
      to_.repository.sink().Create(JoinPath(transaction_->directory(), name), Caching::kCached);
  to->UseBuffer(buffer);
  const CheckedFile::Ranges none;
  CheckedFile checked(*from, is_checked ? ranges->second : none, path);
  CopyDurably(checked, checked.size(), *to, path);
}

void StepCopy::Commit() {
  for (const std::string& directory : directories_) to_.repository.sink().SyncDirectory(directory);
  transaction_->Commit();
}

void StepCopy::End() noexcept {
  if (transaction_) transaction_->End();
}

}  // namespace tensorkeep
