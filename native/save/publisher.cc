#include "save/publisher.h"

namespace tensorkeep {

void Publisher::Append(const ItemSave::Work& work, Stage& stage) {
  for (const std::function<void()>& part : work) stage.push_back({.run = part});
}

LocalPublisher::LocalPublisher(const Save& save)
    : save_(save),
      transaction_(save.repository.NewTransaction(
          save.request.path,
          {.overwrite = save.request.overwrite, .sole_writer = save.request.run != nullptr})) {}

Publisher::Stages LocalPublisher::Open() {
  return {Do([this] {
    transaction_->Begin();
    for (const auto& item : save_.items)
      item->Begin(transaction_->directory(), save_.request.run.get());
  })};
}

Publisher::Stages LocalPublisher::Close() {
  Stage files;
  for (const auto& item : save_.items) {
    Append(item->FinishDataFiles(), files);
    Append(item->WriteMetadata(), files);
  }
  return {files, Do([this] { Seal(); })};
}

void LocalPublisher::Seal() {
  SaveResult& result = save_.result;
  uint64_t not_written = 0;
  for (const auto& item : save_.items) {
    result.stored_bytes += item->Seal(transaction_->Target(), save_.request.incremental);
    not_written += item->bytes_not_written();
  }
  if (save_.request.run) {
    SealedDirectory step(save_.repository.sink(), transaction_->directory());
    for (const Document& document : save_.request.step_documents) step.Write(document);
    result.stored_bytes += step.Seal();
  }
  result.written_bytes = result.stored_bytes - not_written;
}

Publisher::Stages LocalPublisher::Commit() {
  return {Do([this] {
    transaction_->Commit();
    save_.result.committed = true;
    if (!save_.request.incremental) return;
    for (const auto& item : save_.items) item->Committed(*save_.request.run);
  })};
}

Publisher::Stages LocalPublisher::End(const std::optional<Error>& /*failure*/) {
  return {Do([this] {
    const SaveRequest& request = save_.request;
    save_.items.clear();  // The caller may keep the job for long.
    transaction_->End();
    if (request.run) request.run->SetUnsaved(request.path, !save_.result.committed);
  })};
}

}  // namespace tensorkeep
