#pragma once

#include <napi.h>

// The addon's functions, by subject. lib/engine/binding.ts documents each.
namespace tensorkeep::binding {

void ExportEngine(Napi::Object exports);
void ExportTrees(Napi::Object exports);
void ExportSaves(Napi::Object exports);
void ExportReads(Napi::Object exports);
void ExportMappings(Napi::Object exports);
void ExportFiles(Napi::Object exports);
void ExportOutputs(Napi::Object exports);
void ExportArithmetic(Napi::Object exports);
void ExportServices(Napi::Object exports);
void ExportDevices(Napi::Object exports);
void ExportDispatch(Napi::Object exports);
void ExportRuns(Napi::Object exports);

}  // namespace tensorkeep::binding
