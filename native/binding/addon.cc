#include "binding/convert.h"
#include "binding/exports.h"
#include "system/facility.h"
#include "system/library.h"

namespace {

Napi::Object Initialize(Napi::Env env, Napi::Object exports) {
  // Node unloads an addon with the last worker that uses it, but the engine's threads live on.
  tensorkeep::StayLoaded();
  try {
    tensorkeep::MayUse(tensorkeep::Facility::kLocks);  // So that a mistake shows at once.
  } catch (const tensorkeep::Error& error) {
    throw Napi::Error(env, tensorkeep::binding::FromError(env, error));
  }
  tensorkeep::binding::ExportEngine(exports);
  tensorkeep::binding::ExportTrees(exports);
  tensorkeep::binding::ExportSaves(exports);
  tensorkeep::binding::ExportReads(exports);
  tensorkeep::binding::ExportMappings(exports);
  tensorkeep::binding::ExportFiles(exports);
  tensorkeep::binding::ExportOutputs(exports);
  tensorkeep::binding::ExportArithmetic(exports);
  tensorkeep::binding::ExportServices(exports);
  tensorkeep::binding::ExportDevices(exports);
  tensorkeep::binding::ExportDispatch(exports);
  tensorkeep::binding::ExportRuns(exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(tensorkeep, Initialize)
