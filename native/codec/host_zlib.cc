#include "codec/host_zlib.h"

#include "base/error.h"
#include "system/library.h"

namespace tensorkeep {
namespace {

template <typename Function>
Function* FindInZlib(const char* name) {
  void* found = FindHostSymbol(name);
  for (const char* file : {"libz.so.1", "libz.dylib"}) {
    void* const library = found == nullptr ? OpenLibrary(file) : nullptr;
    if (library != nullptr) found = FindSymbol(library, name);
  }
  if (found == nullptr) throw Error(Code::kUnsupported, "zip files need zlib; install that");
  return reinterpret_cast<Function*>(found);
}

Zlib FindZlib() {
  const Zlib zlib{.begin = FindInZlib<decltype(inflateInit2_)>("inflateInit2_"),
                  .step = FindInZlib<decltype(inflate)>("inflate"),
                  .end = FindInZlib<decltype(inflateEnd)>("inflateEnd"),
                  .checksum = FindInZlib<decltype(crc32)>("crc32")};
  // Node's zlib finds the processor's CRC instructions when it is asked for the initial value.
  zlib.checksum(0, nullptr, 0);
  return zlib;
}

}  // namespace

const Zlib& HostZlib() {
  static const Zlib zlib = FindZlib();
  return zlib;
}

}  // namespace tensorkeep
