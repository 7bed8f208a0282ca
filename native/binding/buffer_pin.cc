#include "binding/buffer_pin.h"

// The addon's one step outside Node-API. These two V8 functions have had these signatures since
// Node 14. They are declared here, and weakly, so that one binary serves every version of Node and
// still loads where they are missing.
namespace v8 {

class BackingStore;
class Isolate;

class __attribute__((visibility("default"))) ArrayBuffer {
 public:
  __attribute__((weak)) std::shared_ptr<BackingStore> GetBackingStore();

  // Never called. Its symbol spells out std::shared_ptr, so it resolves only if V8 was built with
  // the same standard library as the addon.
  __attribute__((weak)) static void New(Isolate*, std::shared_ptr<BackingStore>);
};

}  // namespace v8

namespace tensorkeep::binding {

bool CanPinBuffers() { return &v8::ArrayBuffer::New != nullptr; }

BufferPin PinBuffer(napi_value buffer) {
  if (!CanPinBuffers()) return nullptr;
  // A napi_value has the bits of a v8::Local, which are what V8's methods expect as `this`.
  return reinterpret_cast<v8::ArrayBuffer*>(buffer)->GetBackingStore();
}

}  // namespace tensorkeep::binding
