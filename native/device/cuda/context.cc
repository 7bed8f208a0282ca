#include "device/cuda/context.h"

namespace tensorkeep::cuda {

Context::Context(int ordinal) : ordinal_(ordinal) {
  Check("be found", api_.DeviceGet(&device_, ordinal));
  Check("be described", api_.DeviceGetAttribute(&max_pitch_, DeviceAttribute::kMaxPitch, device_));
  Check("be opened", api_.DevicePrimaryCtxRetain(&handle_, device_));
}

Context::~Context() { api_.DevicePrimaryCtxRelease(device_); }

Error Context::Failure(std::string_view action, Result result) const {
  const std::string message =
      Concat("cuda:", ordinal_, " cannot ", action, " (", Driver::Get().NameOf(result), ")");
  if (result != Result::kOutOfMemory) return {Code::kIo, message};
  return {Code::kLimit,
          Concat(message, "; dispose of tensors, or keep some in another memory kind")};
}

void Context::Check(std::string_view action, Result result) const {
  if (result != Result::kSuccess) throw Failure(action, result);
}

Event RecordEvent(const Context& context, StreamHandle stream) {
  EventHandle handle = nullptr;
  context.Call("make an event", &Api::EventCreate, &handle,
               kEventBlockingSync | kEventDisableTiming);
  Event event(handle, [&context](EventHandle made) { context.Try(&Api::EventDestroy, made); });
  context.Call("record an event", &Api::EventRecord, handle, stream);
  return event;
}

void Follow(const Context& context, StreamHandle stream, StreamHandle other) {
  const Event event = RecordEvent(context, other);
  context.Call("wait for a stream", &Api::StreamWaitEvent, stream, event.get(), 0U);
}

Stream NewStream(const Context& context) {
  StreamHandle stream = nullptr;
  context.Call("make a stream", &Api::StreamCreate, &stream, kStreamNonBlocking);
  return {stream, [&context](StreamHandle made) { context.Try(&Api::StreamDestroy, made); }};
}

}  // namespace tensorkeep::cuda
