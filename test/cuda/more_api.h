#pragma once

#include "device/cuda/api.h"

// What only the tests need of the driver, in the form of TENSORKEEP_CUDA_FUNCTIONS.
#define TENSORKEEP_MORE_CUDA_FUNCTIONS(F) \
  F(DeviceGetName, "", char*, int, int)   \
  F(CtxGetCurrent, "", ContextHandle*)    \
  F(MemAllocHost, "_v2", void**, size_t)  \
  F(MemFreeHost, "", void*)               \
  F(MemcpyDtoH, "_v2", void*, Pointer, size_t)

namespace tensorkeep::cuda {

struct MoreApi {
  TENSORKEEP_MORE_CUDA_FUNCTIONS(TENSORKEEP_CUDA_MEMBER)
};

// More results, which the test double gives.
inline constexpr Result kInvalidValue{1};
inline constexpr Result kNotInitialized{3};
inline constexpr Result kInvalidDevice{101};
inline constexpr Result kInvalidContext{201};
inline constexpr Result kInvalidHandle{400};
inline constexpr Result kIllegalAddress{700};
inline constexpr Result kAlreadyRegistered{712};
inline constexpr Result kNotRegistered{713};
inline constexpr Result kDriverMismatch{803};
inline constexpr Result kCaptureUnsupported{900};

#define TENSORKEEP_CUDA_ERRORS(F)                                  \
  F(kInvalidValue, CUDA_ERROR_INVALID_VALUE)                       \
  F(Result::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY)                \
  F(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED)                   \
  F(Result::kStubLibrary, CUDA_ERROR_STUB_LIBRARY)                 \
  F(Result::kNoDevice, CUDA_ERROR_NO_DEVICE)                       \
  F(kInvalidDevice, CUDA_ERROR_INVALID_DEVICE)                     \
  F(kInvalidContext, CUDA_ERROR_INVALID_CONTEXT)                   \
  F(kInvalidHandle, CUDA_ERROR_INVALID_HANDLE)                     \
  F(kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS)                   \
  F(kAlreadyRegistered, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) \
  F(kNotRegistered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)         \
  F(kDriverMismatch, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)            \
  F(kCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

}  // namespace tensorkeep::cuda
