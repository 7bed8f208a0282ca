#include <dlfcn.h>

#include "binding/exports.h"

namespace {

Napi::Object Initialize(Napi::Env /*env*/, Napi::Object exports) {
  // Node unloads an addon with the last worker that uses it, but the engine's threads live on.
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&Initialize), &self) != 0) {
    dlopen(self.dli_fname, RTLD_LAZY | RTLD_NODELETE);
  }
  tensorkeep::binding::ExportEngine(exports);
  tensorkeep::binding::ExportSaves(exports);
  tensorkeep::binding::ExportReads(exports);
  tensorkeep::binding::ExportFiles(exports);
  tensorkeep::binding::ExportOutputs(exports);
  tensorkeep::binding::ExportServices(exports);
  tensorkeep::binding::ExportDevices(exports);
  tensorkeep::binding::ExportDispatch(exports);
  tensorkeep::binding::ExportRuns(exports);
  tensorkeep::binding::ExportProbes(exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(tensorkeep, Initialize)
