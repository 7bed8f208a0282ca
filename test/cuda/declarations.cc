// Compiles only if our declarations of the driver API are those of the toolkit's cuda.h.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "more_api.h"

namespace tensorkeep::cuda {

// The toolkit's name for one of our types.
template <typename Ours>
struct Theirs : std::type_identity<Ours> {};
template <typename Ours>
struct Theirs<Ours*> : std::type_identity<typename Theirs<Ours>::type*> {};
template <typename Ours>
struct Theirs<const Ours> : std::type_identity<const typename Theirs<Ours>::type> {};
template <typename Returned, typename... Parameters>
struct Theirs<Returned(Parameters...)>
    : std::type_identity<typename Theirs<Returned>::type(typename Theirs<Parameters>::type...)> {};

#define SAME_TYPE(ours, theirs)                        \
  template <>                                          \
  struct Theirs<ours> : std::type_identity<theirs> {}; \
  static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs));

SAME_TYPE(Result, CUresult)
SAME_TYPE(DeviceAttribute, CUdevice_attribute)
SAME_TYPE(PointerAttribute, CUpointer_attribute)
SAME_TYPE(MemoryType, CUmemorytype)
SAME_TYPE(CaptureStatus, CUstreamCaptureStatus)
SAME_TYPE(CaptureMode, CUstreamCaptureMode)
SAME_TYPE(ContextHandle, CUcontext)
SAME_TYPE(StreamHandle, CUstream)
SAME_TYPE(EventHandle, CUevent)
SAME_TYPE(Copy2D, CUDA_MEMCPY2D)

// cuda.h turns each name into that of its current symbol with a macro.
#define SPELT(symbol) #symbol
#define EXPANDED(name) SPELT(name)
#define SAME_FUNCTION(name, suffix, ...)                                    \
  static_assert(std::string_view(EXPANDED(cu##name)) == "cu" #name suffix); \
  static_assert(std::is_same_v<Theirs<Result(__VA_ARGS__)>::type, decltype(cu##name)>);

TENSORKEEP_CUDA_FUNCTIONS(SAME_FUNCTION)
TENSORKEEP_MORE_CUDA_FUNCTIONS(SAME_FUNCTION)

#define SAME_VALUE(ours, theirs) \
  static_assert(static_cast<long>(ours) == static_cast<long>(theirs));

SAME_VALUE(Result::kSuccess, CUDA_SUCCESS)
TENSORKEEP_CUDA_ERRORS(SAME_VALUE)
SAME_VALUE(DeviceAttribute::kMaxPitch, CU_DEVICE_ATTRIBUTE_MAX_PITCH)
SAME_VALUE(MemoryType::kHost, CU_MEMORYTYPE_HOST)
SAME_VALUE(MemoryType::kDevice, CU_MEMORYTYPE_DEVICE)
SAME_VALUE(CaptureStatus::kNone, CU_STREAM_CAPTURE_STATUS_NONE)
SAME_VALUE(CaptureStatus::kActive, CU_STREAM_CAPTURE_STATUS_ACTIVE)
SAME_VALUE(CaptureMode::kGlobal, CU_STREAM_CAPTURE_MODE_GLOBAL)
SAME_VALUE(CaptureMode::kRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED)
SAME_VALUE(PointerAttribute::kContext, CU_POINTER_ATTRIBUTE_CONTEXT)
SAME_VALUE(PointerAttribute::kMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
SAME_VALUE(PointerAttribute::kBufferId, CU_POINTER_ATTRIBUTE_BUFFER_ID)
SAME_VALUE(PointerAttribute::kDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME_VALUE(PointerAttribute::kRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
SAME_VALUE(PointerAttribute::kRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE)
SAME_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING)
SAME_VALUE(kEventBlockingSync, CU_EVENT_BLOCKING_SYNC)
SAME_VALUE(kEventDisableTiming, CU_EVENT_DISABLE_TIMING)
SAME_VALUE(kRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE)

#define SAME_FIELD(ours, theirs)                                             \
  static_assert(offsetof(Copy2D, ours) == offsetof(CUDA_MEMCPY2D, theirs) && \
                sizeof(Copy2D{}.ours) == sizeof(CUDA_MEMCPY2D::theirs));
#define SAME_SIDE(side, prefix)             \
  SAME_FIELD(side.x, prefix##XInBytes)      \
  SAME_FIELD(side.y, prefix##Y)             \
  SAME_FIELD(side.type, prefix##MemoryType) \
  SAME_FIELD(side.host, prefix##Host)       \
  SAME_FIELD(side.device, prefix##Device)   \
  SAME_FIELD(side.array, prefix##Array)     \
  SAME_FIELD(side.pitch, prefix##Pitch)

SAME_SIDE(from, src)
SAME_SIDE(to, dst)
SAME_FIELD(width, WidthInBytes)
SAME_FIELD(height, Height)

#if CUDA_VERSION >= 13000
SAME_TYPE(CopyAttributes, CUmemcpyAttributes)
TENSORKEEP_NEWER_CUDA_FUNCTIONS(SAME_FUNCTION)
SAME_VALUE(CopyAttributes::SourceOrder::kStream, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
static_assert(offsetof(CopyAttributes, source_order) ==
              offsetof(CUmemcpyAttributes, srcAccessOrder));
#endif

}  // namespace tensorkeep::cuda
