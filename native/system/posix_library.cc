#include <dlfcn.h>

#include "system/library.h"

namespace tensorkeep {

void* OpenLibrary(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void* FindSymbol(void* library, const char* name) { return dlsym(library, name); }

void* FindHostSymbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

void StayLoaded() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&StayLoaded), &self) != 0)
    dlopen(self.dli_fname, RTLD_LAZY | RTLD_NODELETE);
}

}  // namespace tensorkeep
