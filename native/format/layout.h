#pragma once

#include <string_view>

#include "base/bytes.h"

// The names and limits of a checkpoint directory, as docs/format.md describes it.
namespace tensorkeep {

inline constexpr uint64_t kFormatVersion = 1;

inline constexpr std::string_view kSealFile = "commit_success.txt";
inline constexpr std::string_view kTreeFile = "_TENSORKEEP";
inline constexpr std::string_view kChecksumsFile = "_CHECKSUMS";
inline constexpr std::string_view kManifestFile = "manifest.ocdbt";
inline constexpr std::string_view kOrbaxTreeFile = "_METADATA";
inline constexpr std::string_view kOrbaxStepFile = "_CHECKPOINT_METADATA";
inline constexpr std::string_view kMetricsFile = "metrics/metrics";
inline constexpr std::string_view kStepNotesFile = "_STEP_NOTES";
inline constexpr std::string_view kLateMetricsPrefix = "_LATE_METRICS.";
inline constexpr std::string_view kSetAsideDirectory = "set-aside";
inline constexpr std::string_view kDataDirectory = "d";
inline constexpr std::string_view kArrayNotesDirectory = "array_metadatas";
inline constexpr std::string_view kIndexSuffix = ".index";
inline constexpr std::string_view kFingerprintsSuffix = ".fingerprints";

// Whether a file of this name shows its directory to be a checkpoint, of ours or of Orbax's.
inline bool MarksCheckpoint(std::string_view name) {
  return name == kSealFile || name == kTreeFile || name == kChecksumsFile ||
         name == kManifestFile || name == kOrbaxTreeFile || name == kOrbaxStepFile;
}

inline bool IsCheckpointFileName(std::string_view name) {
  return MarksCheckpoint(name) || name == "_strings.json" || name == "_sharding";
}

inline bool IsArrayNotesFile(std::string_view path) {
  return path.find("array_metadatas/process_") != std::string_view::npos;
}

inline bool IsCheckpointDirectoryName(std::string_view name) {
  return name == kDataDirectory || name == kArrayNotesDirectory ||
         name.starts_with("ocdbt.process_");
}

// How the keys of an array continue after its name. Those of a root that is one array, whose name
// is empty, begin after the slash.
inline constexpr std::string_view kZarrDocumentKey = "/zarr.json";
inline constexpr std::string_view kZarrChunkKey = "/c";

inline constexpr size_t kMaxTreeFileBytes = 256 * kMiB;
inline constexpr size_t kMaxMetadataFileBytes = 2 * kGiB;
// All of a directory's metadata files together.
inline constexpr size_t kMaxMetadataBytes = 2 * kMaxMetadataFileBytes;
// Each of the files that a listing of a run reads.
inline constexpr size_t kMaxStepFileBytes = 64 * kMiB;
inline constexpr size_t kMaxZarrDocumentBytes = 16 * kKiB;

}  // namespace tensorkeep
