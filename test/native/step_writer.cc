#include "step_writer.h"

#include "codec/crc32c.h"
#include "data.h"
#include "format/seal.h"

namespace tensorkeep {

std::optional<Code> StepWriter::Save(const std::string& path, int version) {
  const Transaction::Options options{.sole_writer = true, .fence = [&] { lock_->Confirm(); }};
  const std::unique_ptr<Transaction> transaction =
      stages_on == nullptr ? repository_.NewTransaction(path, options)
                           : NewStoreTransaction(repository_, *stages_on, path, options);
  const std::optional<Code> code = CodeOf([&] {
    transaction->Begin();
    Sink& sink = repository_.sink();
    const auto within = [&](std::string_view name) {
      return JoinPath(transaction->directory(), name);
    };
    for (const char* name : {"item", "item/d"}) sink.MakeSubdirectory(within(name));
    for (const auto& [name, text] : FilesOf(version))
      WriteDurably(sink, within(name), AsBytes(text));
    std::vector<SealedFile> sealed;
    for (const auto& [name, text] : FilesOf(version)) {
      if (name.starts_with('_')) sealed.push_back({name, text.size(), Crc32c(AsBytes(text))});
    }
    WriteDurably(sink, within(kSealFile), AsBytes(EncodeSeal(sealed)));
    transaction->Commit();
  });
  transaction->End();
  return code;
}

int StepWriter::Find(Repository& repository, const std::string& path) {
  const StepFiles step = repository.ReadStep(path);
  if (step.names.empty()) return kAbsent;
  const auto item = step.inner_names.find("item");
  const bool is_sound = step.is_sealed && !step.damage && !step.loss &&
                        item != step.inner_names.end() && item->second.size() == 2;
  return is_sound ? std::stoi(step.step_text) : kDamaged;
}

bool StepWriter::IsWhole(Repository& repository, const std::string& path, int version) {
  return std::ranges::all_of(FilesOf(version), [&](const auto& file) {
    return ReadTextFile(repository, JoinPath(path, file.first), kKiB) == file.second;
  });
}

}  // namespace tensorkeep
