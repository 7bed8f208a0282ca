// The input is read as a seal, both as it is and with a valid checksum after it.
#include "format/seal.h"

#include <cstdlib>

#include "base/error.h"
#include "codec/crc32c.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorkeep;
  const std::string text(AsText({data, size}));
  for (const std::string& seal : {text, text + Hex(Crc32c({data, size}))}) {
    try {
      for (const SealedFile& file : DecodeSeal(seal)) {
        const std::string path = Concat("/", file.name);
        if (path.find("/.") != std::string::npos || path.find("//") != std::string::npos)
          std::abort();
      }
    } catch (const Error&) {
      // Refusing is the right answer to most inputs.
    }
  }
  return 0;
}
