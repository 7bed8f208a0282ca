#include "format/step_reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "codec/crc32c.h"
#include "format/layout.h"
#include "format/seal.h"
#include "storage/files.h"

namespace tensorkeep {

StepFiles ReadStepFiles(Source& source, const std::string& directory) {
  constexpr size_t kMaxBytes = 64 * kMiB;
  const auto read = [&](std::string_view name) {
    return std::string(WithoutEditorMarks(
        ReadTextFile(source, JoinPath(directory, name), kMaxBytes).value_or("")));
  };
  StepFiles step{.names = source.List(directory)};
  const auto marks_step = [](const std::string& name) {
    return name == kOrbaxStepFile || name == kSealFile;
  };
  // A step that has lost its own files must not be passed over as if it had never been.
  const auto is_item = [&](const std::string& name) {
    return std::ranges::any_of(source.List(JoinPath(directory, name)),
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
    step.damage = error;
  }
  return step;
}

}  // namespace tensorkeep
