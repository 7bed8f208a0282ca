#include "binding/exports.h"

namespace tensorkeep::binding {

void ExportServices(Napi::Object /*exports*/) {}

}  // namespace tensorkeep::binding
