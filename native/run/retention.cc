#include "run/retention.h"

#include "base/random_id.h"
#include "format/layout.h"
#include "format/step_reader.h"
#include "storage/files.h"

namespace tensorkeep {

std::string Tiers::Mirrored(const std::string& step) const {
  return JoinPath(mirror->directory(), NameOf(step));
}

StepCopy::StepCopy(const Tiers& tiers, std::string step)
    : mirror_(*tiers.mirror),
      from_(tiers.local->storage()),
      step_(std::move(step)),
      copy_(tiers.Mirrored(step_)),
      transaction_(Transaction::For(mirror_.storage(), copy_, {.sole_writer = true})) {}

std::vector<std::string> StepCopy::Begin() {
  mirror_.ConfirmLock();
  const StepFiles step = ReadStep(from_, step_);
  if (!step.is_step) throw Error(Code::kNotFound, Concat(step_, " is gone"));
  if (!step.damage.empty()) throw Corrupt(step_, " is damaged: ", step.damage);
  // The text has the times of the save, to the nanosecond.
  if (HoldsStep(mirror_.storage(), copy_) &&
      ReadStep(mirror_.storage(), copy_).step_text == step.step_text)
    return {};
  transaction_->Begin();
  std::vector<std::string> names;
  Collect("", names);
  return names;
}

void StepCopy::Collect(const std::string& directory, std::vector<std::string>& names) {
  directories_.push_back(JoinPath(transaction_->directory(), directory));
  for (const std::string& entry : from_.List(JoinPath(step_, directory))) {
    const std::string name = directory.empty() ? entry : JoinPath(directory, entry);
    if (from_.Stat(JoinPath(step_, name)).kind != FileInfo::Kind::kDirectory) {
      names.push_back(name);
      continue;
    }
    mirror_.storage().MakeDirectory(JoinPath(transaction_->directory(), name), 0777);
    Collect(name, names);
  }
}

void StepCopy::Copy(const std::string& name, MutableBytes buffer) const {
  const std::string path = JoinPath(step_, name);
  const std::unique_ptr<File> source = from_.Open(path, Caching::kDirect);
  if (!source) throw Error(Code::kNotFound, Concat(path, " is gone, or is not a file"));
  const Pages pages(kMiB);
  if (pages.bytes().empty()) throw std::bad_alloc();
  const std::unique_ptr<File> copy =
      mirror_.storage().Create(JoinPath(transaction_->directory(), name), Caching::kCached);
  copy->UseBuffer(buffer);
  for (uint64_t offset = 0; offset < source->size();) {
    const size_t size = ReadAll(*source, offset, pages.bytes());
    if (size == 0) throw Corrupt(path, " was cut short while it was being copied");
    WriteAll(*copy, offset, pages.bytes().first(size));
    offset += size;
  }
  copy->SyncAndClose();
}

void StepCopy::Commit() {
  if (directories_.empty()) return;
  Storage& storage = mirror_.storage();
  // Orbax leaves this out on a disk, and needs it on a store, as we do.
  if (storage.objects() != nullptr && !from_.Stat(JoinPath(step_, kSealFile)).exists())
    WriteDurably(storage, JoinPath(transaction_->directory(), kSealFile), AsBytes(RandomId()));
  for (const std::string& directory : directories_) storage.SyncDirectory(directory);
  transaction_->Commit();
}

RetentionResult TakeCare(const Tiers& tiers, const Aftercare& aftercare) {
  RetentionResult result{.damage = tiers.local->Scrub()};
  bool may_prune = result.damage.empty();
  for (const std::string& step : aftercare.needed) {
    if (tiers.mirror->HoldsStep(tiers.Mirrored(step))) continue;
    may_prune = false;
    if (!tiers.local->HoldsStep(step)) result.missing.push_back(step);
  }
  if (!may_prune) return result;
  for (const std::string& step : aftercare.expired) {
    const bool is_local = tiers.local->HoldsStep(step);
    const bool is_mirrored = tiers.mirror->HoldsStep(tiers.Mirrored(step));
    if (is_local && !is_mirrored) continue;
    // In this order, or a crash in between would have it copied again.
    if (is_local) tiers.local->Remove(step);
    if (is_mirrored) tiers.mirror->Remove(tiers.Mirrored(step));
    result.removed.push_back(step);
  }
  return result;
}

}  // namespace tensorkeep
