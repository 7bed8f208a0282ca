#pragma once

#include <zlib.h>

namespace tensorkeep {

// The functions of zlib that zip files need.
struct Zlib {
  decltype(&inflateInit2_) begin;
  decltype(&inflate) step;
  decltype(&inflateEnd) end;
  decltype(&crc32) checksum;
};

// Node exports a zlib for addons. It is looked up and not linked, so that the addon still loads in
// a host that does not, where the system's serves. Throws kUnsupported if there is neither.
const Zlib& HostZlib();

}  // namespace tensorkeep
