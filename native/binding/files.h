#pragma once

#include <napi.h>

#include "format/file_set.h"

namespace tensorkeep::binding {

// A file as lib/engine/records.ts has it in `FoundFile`.
Napi::Object FromFound(Napi::Env env, std::string_view name, const FileSet::Found& found);

// Throws kCorrupt, with the file's name, if the file ends before the span does.
std::string ReadSpan(FileSet& files, uint32_t number, uint64_t offset, size_t length);

}  // namespace tensorkeep::binding
