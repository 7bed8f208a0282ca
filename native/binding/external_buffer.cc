#include "binding/external_buffer.h"

#include <atomic>

#include "binding/buffer_pin.h"
#include "binding/convert.h"

namespace tensorkeep::binding {

void ExternalBuffer::CheckIsAllowed(Napi::Env env, std::string_view advice) {
  static uint8_t byte = 0;
  // Only a success is remembered, since the call also fails in a worker that is being terminated.
  static std::atomic<bool> is_allowed = false;
  napi_value buffer = nullptr;
  if (!is_allowed &&
      napi_create_external_arraybuffer(env, &byte, 1, nullptr, nullptr, &buffer) != napi_ok) {
    throw Error(Code::kUnsupported,
                Concat("this runtime forbids buffers over native memory; ", advice));
  }
  is_allowed = true;
}

Napi::Object ExternalBuffer::New(Napi::Env env, std::shared_ptr<Memory> memory,
                                 std::shared_ptr<FinalizedMemory> finalized) {
  const auto finalize = [](auto /*env*/, void* /*data*/, void* hint) {
    const std::unique_ptr<ExternalBuffer> self(static_cast<ExternalBuffer*>(hint));
    if (!self->store_.expired()) self->finalized_->push_back(self->memory_);
  };
  if (memory->address() == nullptr) throw Error(Code::kInvalidArgument, "it is not in memory");
  CheckIsAllowed(env, "use deviceGet()");
  // A call that fails, as in a worker that is being terminated, may still run the finalizer. So
  // only that deletes this, and it gets the memory after the call.
  auto* const self = new ExternalBuffer;
  napi_value buffer = nullptr;
  if (napi_create_external_arraybuffer(env, memory->address(), memory->size(), finalize, self,
                                       &buffer) != napi_ok ||
      napi_wrap(env, buffer, self, nullptr, nullptr, nullptr) != napi_ok) {
    throw Error(Code::kLimit, Concat("this runtime cannot make a buffer over ", memory->size(),
                                     " bytes of native memory"));
  }
  self->memory_ = std::move(memory);
  self->store_ = PinBuffer(buffer);
  self->finalized_ = std::move(finalized);
  return {env, buffer};
}

Napi::Array ExternalBuffer::NewAll(Napi::Env env, std::span<const std::shared_ptr<Memory>> memories,
                                   const std::shared_ptr<FinalizedMemory>& finalized) {
  // V8 collects garbage for every 64 MiB of new buffers, which takes far longer than making them.
  // So their sizes are taken off its count one by one, and put back all at once.
  int64_t uncounted = 0;
  const Napi::Array buffers =
      FromVector(env, memories, [&](const std::shared_ptr<Memory>& memory) -> Napi::Value {
        if (!memory || memory->size() == 0) return env.Undefined();
        const Napi::Object buffer = New(env, memory, finalized);
        const auto size = static_cast<int64_t>(memory->size());
        Napi::MemoryManagement::AdjustExternalMemory(env, -size);
        uncounted += size;
        return buffer;
      });
  Napi::MemoryManagement::AdjustExternalMemory(env, uncounted);
  return buffers;
}

void ExternalBuffer::Revoke(Napi::Object buffer) {
  const Napi::Env env = buffer.Env();
  bool was_detached = true;
  void* wrapped = nullptr;  // Valid only until the buffer is detached.
  napi_is_detached_arraybuffer(env, buffer, &was_detached);
  if (was_detached || napi_unwrap(env, buffer, &wrapped) != napi_ok) return;
  auto* const self = static_cast<ExternalBuffer*>(wrapped);
  // Node's own asynchronous calls hold the buffer's object and a bare pointer, so the addresses
  // have to stay valid for as long as that object does.
  buffer.AddFinalizer([](Napi::Env, std::shared_ptr<void>* kept) { delete kept; },
                      new std::shared_ptr<void>(self->memory_->reservation()));
  const BufferPin store = PinBuffer(buffer);
  // The finalizer waits for the event loop, which may be long in coming. It need not be waited for
  // unless the bytes have gone on to someone else, such as a save that borrows them.
  if (napi_detach_arraybuffer(env, buffer) == napi_ok && store.use_count() == 1)
    self->memory_.reset();
}

}  // namespace tensorkeep::binding
