#pragma once

#include <cstddef>

// The part of CUDA's driver API that is used here, declared so that building needs no toolkit.
// test/cuda/declarations.cc holds all of it against cuda.h.
namespace tensorkeep::cuda {

// Only those that are told apart.
enum class Result { kSuccess = 0, kOutOfMemory = 2, kStubLibrary = 34, kNoDevice = 100 };

enum class DeviceAttribute { kMaxPitch = 11 };
enum class MemoryType { kHost = 1, kDevice = 2 };
enum class CaptureStatus { kNone = 0, kActive = 1 };
enum class CaptureMode { kGlobal = 0, kRelaxed = 2 };

enum class PointerAttribute {
  kContext = 1,
  kMemoryType = 2,
  kBufferId = 7,
  kDeviceOrdinal = 9,
  kRangeStart = 11,
  kRangeSize = 12,
};

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kRegisterPortable = 1;

using Pointer = unsigned long long;
using ContextHandle = struct OpaqueContext*;
using StreamHandle = struct OpaqueStream*;
using EventHandle = struct OpaqueEvent*;

struct Copy2D {
  struct Side {
    size_t x;
    size_t y;
    MemoryType type;
    const void* host;
    Pointer device;
    void* array;
    size_t pitch;
  };

  Side from;
  Side to;
  size_t width;
  size_t height;
};

// The attributes of all copies of a batch. The hints are for managed memory, and stay zeros.
struct CopyAttributes {
  enum class SourceOrder { kStream = 1 };

  SourceOrder source_order = SourceOrder::kStream;
  int source_hint[2] = {};
  int destination_hint[2] = {};
  unsigned flags = 0;
};

// F(name after "cu", the symbol's suffix, parameters...). A symbol with no suffix where cuda.h has
// one is an older function, often with 32-bit sizes. None is a _ptsz variant, so the null stream is
// the legacy default stream.
#define TENSORKEEP_CUDA_FUNCTIONS(F)                                        \
  F(Init, "", unsigned)                                                     \
  F(GetErrorName, "", Result, const char**)                                 \
  F(DeviceGetCount, "", int*)                                               \
  F(DeviceGet, "", int*, int)                                               \
  F(DeviceGetAttribute, "", int*, DeviceAttribute, int)                     \
  F(DevicePrimaryCtxRetain, "", ContextHandle*, int)                        \
  F(DevicePrimaryCtxRelease, "_v2", int)                                    \
  F(CtxPushCurrent, "_v2", ContextHandle)                                   \
  F(CtxPopCurrent, "_v2", ContextHandle*)                                   \
  F(ThreadExchangeStreamCaptureMode, "", CaptureMode*)                      \
  F(MemAlloc, "_v2", Pointer*, size_t)                                      \
  F(MemFree, "_v2", Pointer)                                                \
  F(MemGetInfo, "_v2", size_t*, size_t*)                                    \
  F(MemHostRegister, "_v2", void*, size_t, unsigned)                        \
  F(MemHostUnregister, "", void*)                                           \
  F(PointerGetAttributes, "", unsigned, PointerAttribute*, void**, Pointer) \
  F(MemsetD8Async, "", Pointer, unsigned char, size_t, StreamHandle)        \
  F(MemcpyAsync, "", Pointer, Pointer, size_t, StreamHandle)                \
  F(MemcpyDtoHAsync, "_v2", void*, Pointer, size_t, StreamHandle)           \
  F(MemcpyHtoDAsync, "_v2", Pointer, const void*, size_t, StreamHandle)     \
  F(Memcpy2DAsync, "_v2", const Copy2D*, StreamHandle)                      \
  F(StreamCreate, "", StreamHandle*, unsigned)                              \
  F(StreamDestroy, "_v2", StreamHandle)                                     \
  F(StreamGetCtx, "", StreamHandle, ContextHandle*)                         \
  F(StreamIsCapturing, "", StreamHandle, CaptureStatus*)                    \
  F(StreamSynchronize, "", StreamHandle)                                    \
  F(StreamWaitEvent, "", StreamHandle, EventHandle, unsigned)               \
  F(EventCreate, "", EventHandle*, unsigned)                                \
  F(EventDestroy, "_v2", EventHandle)                                       \
  F(EventRecord, "", EventHandle, StreamHandle)                             \
  F(EventSynchronize, "", EventHandle)

// The functions that drivers before CUDA 13 lack. They are then null.
#define TENSORKEEP_NEWER_CUDA_FUNCTIONS(F)                                                  \
  F(MemcpyBatchAsync, "_v2", Pointer*, Pointer*, size_t*, size_t, CopyAttributes*, size_t*, \
    size_t, StreamHandle)

#define TENSORKEEP_CUDA_MEMBER(name, suffix, ...) Result (*name)(__VA_ARGS__) = nullptr;

struct Api {
  TENSORKEEP_CUDA_FUNCTIONS(TENSORKEEP_CUDA_MEMBER)
  TENSORKEEP_NEWER_CUDA_FUNCTIONS(TENSORKEEP_CUDA_MEMBER)
};

}  // namespace tensorkeep::cuda
