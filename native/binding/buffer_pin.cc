// The addon's one step outside Node-API. V8's functions are looked up and not linked, so that one
// binary serves every version of Node and still loads where they are missing.
#include "binding/buffer_pin.h"

#include "system/facility.h"
#include "system/library.h"

namespace tensorkeep::binding {
namespace {

// v8::ArrayBuffer::New(Isolate*, std::shared_ptr<BackingStore>), which is never called. Its symbol
// spells out std::shared_ptr, so it is found only if V8 has the same C++ library as the addon.
#ifdef _LIBCPP_VERSION
constexpr const char* kSharedPtrWitness =
    "_ZN2v811ArrayBuffer3NewEPNS_7IsolateENSt3__110shared_ptrINS_12BackingStoreEEE";
#else
constexpr const char* kSharedPtrWitness =
    "_ZN2v811ArrayBuffer3NewEPNS_7IsolateESt10shared_ptrINS_12BackingStoreEE";
#endif

// Methods of v8::ArrayBuffer. A napi_value has the bits of a v8::Local, which are what they expect
// as `this` and as arguments.
struct V8Methods {
  BufferPin (*get_backing_store)(napi_value buffer) = nullptr;
  void (*set_detach_key)(napi_value buffer, napi_value key) = nullptr;

  static const V8Methods& Get() {
    static const V8Methods methods = [] {
      V8Methods found;
      if (!MayUse(Facility::kBufferPins) || FindHostSymbol(kSharedPtrWitness) == nullptr)
        return found;
      Find(found.get_backing_store, "_ZN2v811ArrayBuffer15GetBackingStoreEv");
      Find(found.set_detach_key, "_ZN2v811ArrayBuffer12SetDetachKeyENS_5LocalINS_5ValueEEE");
      return found;
    }();
    return methods;
  }

  template <typename Function>
  static void Find(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(FindHostSymbol(symbol));
  }
};

// By trying, since no version number promises it: does a transfer to another length leave the
// pinned memory alone, and copy out of it?
bool PinSurvivesResizingTransfer(Napi::Env env) {
  const Napi::ArrayBuffer buffer = Napi::ArrayBuffer::New(env, 64);
  const Napi::Value transfer = buffer.Get("transfer");
  if (!transfer.IsFunction()) return true;
  const BufferPin pin = PinBuffer(buffer);
  return PinBuffer(transfer.As<Napi::Function>().Call(buffer, {Napi::Number::New(env, 16)})) != pin;
}

}  // namespace

bool CanPinBuffers(Napi::Env env) {
  static const bool can =
      V8Methods::Get().get_backing_store != nullptr && PinSurvivesResizingTransfer(env);
  return can;
}

bool CanPinBuffers() { return V8Methods::Get().get_backing_store != nullptr; }

BufferPin PinBuffer(napi_value buffer) {
  const auto get_backing_store = V8Methods::Get().get_backing_store;
  return get_backing_store == nullptr ? nullptr : get_backing_store(buffer);
}

bool CanPinBuffersForGood(Napi::Env env) {
  const V8Methods& v8 = V8Methods::Get();
  return CanPinBuffers(env) || (v8.get_backing_store != nullptr && v8.set_detach_key != nullptr);
}

BufferPin PinBufferForGood(Napi::Value buffer) {
  const Napi::Env env = buffer.Env();
  if (buffer.IsArrayBuffer() && !CanPinBuffers(env) && CanPinBuffersForGood(env))
    V8Methods::Get().set_detach_key(buffer, Napi::Object::New(env));
  return PinBuffer(buffer);
}

}  // namespace tensorkeep::binding
