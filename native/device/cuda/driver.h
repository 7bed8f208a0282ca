#pragma once

#include <string>

#include "device/cuda/api.h"

namespace tensorkeep::cuda {

struct Driver {
  // Loads and initialises the driver on the first call, for the life of the process. That makes
  // no context, and so takes no memory of a GPU.
  static const Driver& Get();

  // Such as "CUDA_ERROR_OUT_OF_MEMORY".
  std::string NameOf(Result result) const;

  void* library = nullptr;
  Api api;  // Complete if there are devices.
  size_t device_count = 0;
  std::string problem;  // Why a driver that is installed cannot be used, if so.
};

}  // namespace tensorkeep::cuda
