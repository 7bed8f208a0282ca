#pragma once

#include <napi.h>

namespace tensorkeep::binding {

// File access for the parsers in lib/foreign/. lib/engine/read-binding.ts documents each function.
void ExportForeignFiles(Napi::Object exports);
void ExportOutputs(Napi::Object exports);

}  // namespace tensorkeep::binding
