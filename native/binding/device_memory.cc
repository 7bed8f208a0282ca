#include "binding/device_memory.h"

#include <tuple>

namespace tensorkeep::binding {

BufferPin DeviceMemory::PinOwner() const {
  if (owner_.IsEmpty() || owner_.Value().IsEmpty()) return nullptr;
  return std::make_shared<Napi::ObjectReference>(Napi::Persistent(owner_.Value()));
}

Napi::Value DeviceMemory::NewBuffer(Napi::Env env, std::shared_ptr<FinalizedMemory> finalized) {
  if (memory_->address() == nullptr) throw Error(Code::kInvalidArgument, "it is not in memory");
  keep_alive_ = std::make_shared<KeepAlive>(KeepAlive{memory_, {}, std::move(finalized)});
  auto hint = std::make_unique<Holder>(keep_alive_);
  const auto finalize = [](auto /*env*/, void* /*data*/, void* holder) {
    const std::unique_ptr<Holder> owned(static_cast<Holder*>(holder));
    KeepAlive& keep = **owned;
    if (!keep.store.expired()) keep.finalized->push_back(keep.kept);
  };
  napi_value buffer = nullptr;
  if (napi_create_external_arraybuffer(env, memory_->address(), memory_->size(), finalize,
                                       hint.get(), &buffer) != napi_ok) {
    throw Error(Code::kUnsupported,
                "this runtime forbids buffers over native memory; use deviceGet()");
  }
  std::ignore = hint.release();
  keep_alive_->store = PinBuffer(buffer);
  buffer_ = Napi::Persistent(Napi::Value(env, buffer));
  return {env, buffer};
}

void DeviceMemory::WeighOnCollector(Napi::Env env) {
  weight_ = static_cast<int64_t>(memory_->size());
  Napi::MemoryManagement::AdjustExternalMemory(env, weight_);
}

void DeviceMemory::Close(Napi::Env env, bool revoke) {
  Napi::MemoryManagement::AdjustExternalMemory(env, -weight_);
  if (!revoke || buffer_.IsEmpty()) return;
  const napi_value buffer = buffer_.Value();
  bool was_detached = true;
  napi_is_detached_arraybuffer(env, buffer, &was_detached);
  const BufferPin store = was_detached ? nullptr : PinBuffer(buffer);
  if (!was_detached && napi_detach_arraybuffer(env, buffer) == napi_ok) {
    // The finalizer waits for the event loop, which may be long in coming. It need not be waited
    // for unless the bytes have gone on to someone else: a transfer, or a save that borrows them.
    if (store.use_count() == 1) keep_alive_->kept.reset();
    // Node's own asynchronous calls hold the buffer's object and a bare pointer, so the addresses
    // have to stay valid for as long as that object does.
    Napi::Object(env, buffer)
        .AddFinalizer([](Napi::Env, std::shared_ptr<void>* kept) { delete kept; },
                      new std::shared_ptr<void>(memory_->reservation()));
  }
  buffer_.Reset();
}

}  // namespace tensorkeep::binding
