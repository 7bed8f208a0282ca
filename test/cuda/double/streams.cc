// The test double's devices, contexts, streams and events.
#include <cstdio>
#include <utility>

#include "machine.h"

namespace tensorkeep::cuda {
using namespace test_double;
namespace {

// So that an ordinal does not pass for a device.
constexpr int kFirstDevice = 70;

PrimaryContext& ContextOf(Call& call, int device) {
  call.Require(device >= kFirstDevice && device < kFirstDevice + kDevices, kInvalidDevice,
               "there is no such device");
  return call.machine.contexts[device - kFirstDevice];
}

std::pair<PrimaryContext*, Mark>& EventOf(Call& call, EventHandle event) {
  call.Require(call.machine.events.contains(event), kInvalidHandle, "there is no such event");
  return call.machine.events[event];
}

}  // namespace

DRIVER_FUNCTION cuInit(unsigned flags) {
  return Call::Make(__func__, Call::kNothing, [&](Call& call) {
    call.Require(flags == 0, kInvalidValue, "the flags are not 0");
    if (!std::exchange(call.machine.initialised, true)) StartRunningStreams();
  });
}

DRIVER_FUNCTION cuGetErrorName(Result result, const char** name) {
  *name = nullptr;
#define NAME_IF(value, text) \
  if (result == (value)) *name = #text;
  TENSORKEEP_CUDA_ERRORS(NAME_IF)
  return *name != nullptr ? Result::kSuccess : kInvalidValue;
}

DRIVER_FUNCTION cuDeviceGetCount(int* count) {
  return Call::Make(__func__, Call::kInit, [&](Call&) { *count = kDevices; });
}

DRIVER_FUNCTION cuDeviceGet(int* device, int ordinal) {
  return Call::Make(__func__, Call::kInit,
                    [&](Call& call) { ContextOf(call, *device = kFirstDevice + ordinal); });
}

DRIVER_FUNCTION cuDeviceGetName(char* name, int room, int device) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    ContextOf(call, device);
    std::snprintf(name, room, "test double, not a GPU");
  });
}

DRIVER_FUNCTION cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int device) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    ContextOf(call, device);
    call.Require(attribute == DeviceAttribute::kMaxPitch, kInvalidValue, "an unknown attribute");
    *value = kMaxPitch;
  });
}

DRIVER_FUNCTION cuDevicePrimaryCtxRetain(ContextHandle* handle, int device) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    PrimaryContext& context = ContextOf(call, device);
    if (context.retained++ == 0) ++call.machine.counts["openContexts"];
    *handle = reinterpret_cast<ContextHandle>(&context);
  });
}

DRIVER_FUNCTION cuDevicePrimaryCtxRelease_v2(int device) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    Machine& machine = call.machine;
    PrimaryContext& context = ContextOf(call, device);
    call.Require(context.retained > 0, kInvalidContext, "it was not retained");
    if (--context.retained > 0) return;
    --machine.counts["openContexts"];
    context.faulted = false;
    bool leaves = context.allocated > 0;
    for (const auto& [start, range] : machine.registrations) leaves |= range.context == &context;
    for (const auto& [handle, event] : machine.events) leaves |= event.first == &context;
    for (const auto& [handle, stream] : machine.stream_handles)
      leaves |= stream->context == &context;
    call.Require(!leaves, kInvalidContext, "memory, streams or events are left behind");
  });
}

DRIVER_FUNCTION cuCtxPushCurrent_v2(ContextHandle handle) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    auto* const context = reinterpret_cast<PrimaryContext*>(handle);
    call.Require(context != nullptr && context->retained > 0, kInvalidContext,
                 "it is not retained");
    context_stack.push_back(context);
  });
}

DRIVER_FUNCTION cuCtxPopCurrent_v2(ContextHandle* handle) {
  return Call::Make(__func__, Call::kInit, [&](Call& call) {
    call.Require(!context_stack.empty(), kInvalidContext, "no context is current");
    *handle = reinterpret_cast<ContextHandle>(&call.context());
    context_stack.pop_back();
  });
}

DRIVER_FUNCTION cuCtxGetCurrent(ContextHandle* handle) {
  *handle = context_stack.empty() ? nullptr : reinterpret_cast<ContextHandle>(context_stack.back());
  return Result::kSuccess;
}

DRIVER_FUNCTION cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return Result::kSuccess;
}

DRIVER_FUNCTION cuStreamCreate(StreamHandle* handle, unsigned flags) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    if (call.context().faulted) return;
    *handle = reinterpret_cast<StreamHandle>(++call.machine.last_id);
    call.machine.stream_handles[*handle] = call.NewStream((flags & kStreamNonBlocking) == 0);
  });
}

DRIVER_FUNCTION cuStreamDestroy_v2(StreamHandle handle) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    call.OwnStream(handle);
    call.machine.stream_handles.erase(handle);
  });
}

DRIVER_FUNCTION cuStreamGetCtx(StreamHandle stream, ContextHandle* handle) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    *handle = reinterpret_cast<ContextHandle>(call.StreamOf(stream)->context);
  });
}

DRIVER_FUNCTION cuStreamIsCapturing(StreamHandle stream, CaptureStatus* status) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    *status = call.StreamOf(stream)->capturing ? CaptureStatus::kActive : CaptureStatus::kNone;
  });
}

DRIVER_FUNCTION cuStreamSynchronize(StreamHandle stream) {
  return Call::Make(__func__, Call::kNoCapture,
                    [&](Call& call) { call.WaitFor(call.Queue(call.OwnStream(stream), {})); });
}

DRIVER_FUNCTION cuStreamWaitEvent(StreamHandle stream, EventHandle event, unsigned flags) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    call.Require(flags == 0, kInvalidValue, "the flags are not 0");
    call.Queue(call.OwnStream(stream), {.after = {EventOf(call, event).second}});
  });
}

DRIVER_FUNCTION cuEventCreate(EventHandle* event, unsigned /*flags*/) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    if (call.context().faulted) return;
    *event = reinterpret_cast<EventHandle>(++call.machine.last_id);
    call.machine.events[*event].first = &call.context();
  });
}

DRIVER_FUNCTION cuEventDestroy_v2(EventHandle event) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    EventOf(call, event);
    call.machine.events.erase(event);
  });
}

DRIVER_FUNCTION cuEventRecord(EventHandle event, StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    auto& [context, mark] = EventOf(call, event);
    call.Require(context == &call.context(), kInvalidHandle, "the event is of another context");
    mark = call.Queue(call.OwnStream(stream), {});
  });
}

DRIVER_FUNCTION cuEventSynchronize(EventHandle event) {
  return Call::Make(__func__, Call::kNoCapture,
                    [&](Call& call) { call.WaitFor(Mark(EventOf(call, event).second)); });
}

}  // namespace tensorkeep::cuda
