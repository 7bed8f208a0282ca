#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"

// The seal is the last file of a checkpoint to be written. It lists all the others.
namespace tensorkeep {

inline constexpr std::string_view kSealMagic = "tensorkeep ";
inline constexpr size_t kMaxSealBytes = 4 * kMiB;

struct SealedFile {
  std::string name;  // Relative to the checkpoint, and within it.
  uint64_t size = 0;
  std::optional<uint32_t> checksum;  // None for a data file, whose chunks each have their own.
  // A data file from an earlier checkpoint. Between its chunks may lie ones that are no longer
  // used.
  bool inherited = false;
};

// Whether a name from a file that may be hostile is a plain relative path.
bool StaysInside(std::string_view name);

std::string EncodeSeal(const std::vector<SealedFile>& files);

// Throws kCorrupt, or kUnsupported for a later format version.
std::vector<SealedFile> DecodeSeal(std::string_view text);

// A text file without the byte-order mark and the final line break that an editor may have added.
std::string_view WithoutEditorMarks(std::string_view text);

// The most bytes that WithoutEditorMarks removes.
inline constexpr size_t kMaxEditorMarks = 5;

}  // namespace tensorkeep
