#include "binding/device_memory.h"

namespace tensorkeep::binding {

BufferPin DeviceMemory::PinOwner() const {
  if (owner_.IsEmpty() || owner_.Value().IsEmpty()) return nullptr;
  return std::make_shared<Napi::ObjectReference>(Napi::Persistent(owner_.Value()));
}

Napi::Value DeviceMemory::NewBuffer(Napi::Env env, std::shared_ptr<FinalizedMemory> finalized) {
  buffer_ = Napi::Persistent(ExternalBuffer::New(env, memory_, std::move(finalized)));
  return buffer_.Value();
}

void DeviceMemory::WeighOnCollector(Napi::Env env) {
  weight_ = static_cast<int64_t>(memory_->size());
  Napi::MemoryManagement::AdjustExternalMemory(env, weight_);
}

void DeviceMemory::Close(Napi::Env env, bool revoke) {
  Napi::MemoryManagement::AdjustExternalMemory(env, -weight_);
  if (!revoke || buffer_.IsEmpty()) return;
  ExternalBuffer::Revoke(buffer_.Value());
  buffer_.Reset();
}

}  // namespace tensorkeep::binding
