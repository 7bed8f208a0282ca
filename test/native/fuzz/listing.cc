// The input is a manifest followed by the file d/i, which holds the nodes. Their checksums are
// mended, or the fuzzer would never get past those.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/random_id.h"
#include "codec/crc32c.h"
#include "format/ocdbt_listing.h"
#include "storage/file_system.h"

namespace tensorkeep {
namespace {

struct Directory {
  Directory() { std::filesystem::create_directories(path / "d"); }
  ~Directory() { std::filesystem::remove_all(path); }

  // Some file systems flush a file that is emptied and written again.
  void Put(const char* name, Bytes bytes) const {
    std::filesystem::remove(path / name);
    std::ofstream(path / name, std::ios::binary) << AsText(bytes);
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / Concat("tensorkeep-fuzz-", RandomId());
};

// Returns the length of the record at the front, which follows its magic number.
size_t Mend(MutableBytes rest) {
  if (rest.size() < 16) return rest.size();
  const size_t length = std::clamp<uint64_t>(Load<uint64_t>(&rest[4]), 16, rest.size());
  Store(&rest[length - 4], Crc32c(rest.first(length - 4)));
  return length;
}

}  // namespace
}  // namespace tensorkeep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorkeep;
  static const Directory directory;
  std::vector<uint8_t> input(data, data + size);
  const MutableBytes nodes = MutableBytes(input).subspan(Mend(input));
  for (MutableBytes rest = nodes; !rest.empty();) rest = rest.subspan(Mend(rest));
  directory.Put("manifest.ocdbt", Bytes(input).first(size - nodes.size()));
  directory.Put("d/i", nodes);

  FileSet files(LocalFileSystem(), directory.path);
  try {
    const OcdbtListing listing = ListOcdbt(files);
    if (std::ranges::count(listing.keys, '\0') != std::ssize(listing.values)) std::abort();
    for (const auto& [file, offset, length] : listing.values) {
      if (file >= listing.files.size()) std::abort();
      if (file == 0 && files.Read(listing.files[0].found.number, offset, length).size() != length)
        std::abort();
    }
  } catch (const Error&) {
    // Refusing is the right answer to most inputs.
  }
  return 0;
}
