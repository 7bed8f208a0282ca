#include "device/cuda/driver.h"

#include "base/text.h"
#include "system/library.h"

namespace tensorkeep::cuda {
namespace {

#ifdef _WIN32
constexpr const char* kDriverFile = "nvcuda.dll";
#else
constexpr const char* kDriverFile = "libcuda.so.1";
#endif

template <typename Function>
void Find(Driver& driver, Function& function, const char* symbol) {
  function = reinterpret_cast<Function>(FindSymbol(driver.library, symbol));
  if (function == nullptr) driver.problem = Concat("it is too old to have ", symbol);
}

Driver LoadDriver() {
  Driver driver;
  driver.library = OpenLibrary(kDriverFile);
  if (driver.library == nullptr) return driver;
#define TENSORKEEP_FIND(name, suffix, ...) Find(driver, driver.api.name, "cu" #name suffix);
  TENSORKEEP_CUDA_FUNCTIONS(TENSORKEEP_FIND)
  if (!driver.problem.empty()) return driver;
  TENSORKEEP_NEWER_CUDA_FUNCTIONS(TENSORKEEP_FIND)
  driver.problem.clear();
#undef TENSORKEEP_FIND

  int count = 0;
  Result result = driver.api.Init(0);
  if (result == Result::kSuccess) result = driver.api.DeviceGetCount(&count);
  if (result == Result::kSuccess) {
    driver.device_count = static_cast<size_t>(count);
  } else if (result != Result::kNoDevice && result != Result::kStubLibrary) {
    driver.problem = Concat("it fails to start with ", driver.NameOf(result));
  }
  return driver;
}

}  // namespace

const Driver& Driver::Get() {
  static const auto* const driver = new Driver(LoadDriver());
  return *driver;
}

std::string Driver::NameOf(Result result) const {
  const char* name = nullptr;
  if (api.GetErrorName(result, &name) == Result::kSuccess) return name;
  return Concat("CUDA error ", static_cast<int>(result));
}

}  // namespace tensorkeep::cuda
