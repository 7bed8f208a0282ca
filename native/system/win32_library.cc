#include "system/library.h"
#include "system/win32.h"

namespace tensorkeep {

void* OpenLibrary(const char* name) {
  // Never from the working directory or the PATH, where anyone may have left a file of that name.
  return LoadLibraryExA(name, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void* FindSymbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void* FindHostSymbol(const char* name) { return FindSymbol(GetModuleHandleW(nullptr), name); }

void StayLoaded() {
  HMODULE self = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<const wchar_t*>(&StayLoaded), &self);
}

}  // namespace tensorkeep
