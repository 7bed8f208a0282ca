#include "format/step_reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "codec/crc32c.h"
#include "commit/store_scratch.h"
#include "format/layout.h"
#include "format/seal.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

StepFiles ReadStepIn(Storage& storage, const std::string& directory) {
  constexpr size_t kMaxBytes = 64 * kMiB;
  const auto read = [&](std::string_view name) {
    return std::string(WithoutEditorMarks(
        ReadTextFile(storage, JoinPath(directory, name), kMaxBytes).value_or("")));
  };
  StepFiles step{.names = storage.List(directory)};
  // What a save to a store has staged there looks like an item, but is not committed.
  std::erase_if(step.names,
                [](const std::string& name) { return StoreScratch::Of("/" + name).has_value(); });
  const auto marks_step = [](const std::string& name) {
    return name == kOrbaxStepFile || name == kSealFile;
  };
  // A step that has lost its own files must not be passed over as if it had never been.
  const auto is_item = [&](const std::string& name) {
    return std::ranges::any_of(storage.List(JoinPath(directory, name)),
                               [](const std::string& inner) {
                                 return inner == kSealFile || inner == kOrbaxTreeFile ||
                                        inner == kTreeFile || inner == kManifestFile;
                               });
  };
  step.is_step =
      std::ranges::any_of(step.names, marks_step) || std::ranges::any_of(step.names, is_item);
  if (!step.is_step) return step;
  try {
    step.step_text = read(kOrbaxStepFile);
    step.metrics_text = read(kMetricsFile);
    // Orbax's own steps have no checksums.
    const std::string seal = read(kSealFile);
    if (!seal.starts_with(kSealMagic) && step.step_text.starts_with(R"({"item_handlers")"))
      return step;
    if (seal.empty() && step.step_text.empty()) return step;
    for (const SealedFile& file : DecodeSeal(seal)) {
      const std::string& text = file.name == kMetricsFile ? step.metrics_text : step.step_text;
      if ((file.name == kMetricsFile || file.name == kOrbaxStepFile) &&
          Crc32c(AsBytes(text)) != file.checksum) {
        throw Corrupt(file.name, " does not match its checksum");
      }
    }
  } catch (const Error& error) {
    // A store that does not answer says nothing about the step.
    const bool unanswered = error.code() == Code::kIo || error.code() == Code::kTimeout;
    if (unanswered && storage.objects() != nullptr) throw;
    step.damage = error.what();
  }
  return step;
}

}  // namespace

StepFiles ReadStep(Storage& storage, const std::string& directory) {
  if (storage.objects() == nullptr) return ReadStepIn(storage, directory);
  // The files of a step that is being committed or removed come and go one by one.
  for (std::string place = storage.RealPath(directory); !place.empty();) {
    StepFiles step = ReadStepIn(storage, place);
    if (step.is_step && step.damage.empty() && !step.step_text.empty()) return step;
    const std::string before = std::exchange(place, storage.RealPath(directory));
    // It can also have been absent, then begun and committed while it was read.
    if (place == before) return step.is_step ? ReadStepIn(storage, place) : step;
  }
  return {};
}

bool HoldsStep(Storage& storage, const std::string& path) {
  ObjectStore* const store = storage.objects();
  if (store == nullptr) return storage.Stat(path).exists();
  if (store->Head(JoinPath(path, kSealFile))) return true;
  return store->Head(JoinPath(path, kOrbaxStepFile)) && !storage.RealPath(path).empty();
}

}  // namespace tensorkeep
