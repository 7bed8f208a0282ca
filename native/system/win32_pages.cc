#include "system/pages.h"
#include "system/win32.h"

namespace tensorkeep {

size_t PageSize() {
  SYSTEM_INFO system{};
  GetSystemInfo(&system);
  return system.dwPageSize;
}

MutableBytes Pages::Map(size_t size) {
  // Committing counts against the system's limit at once, but takes no memory until it is touched.
  void* const start = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  return start == nullptr ? MutableBytes() : MutableBytes(static_cast<uint8_t*>(start), size);
}

void Pages::Unmap(MutableBytes pages) { VirtualFree(pages.data(), 0, MEM_RELEASE); }

bool PinPages(MutableBytes pages) {
  if (VirtualLock(pages.data(), pages.size())) return true;
  // A process may lock only as much as its least working set, which begins at 50 pages.
  const HANDLE process = GetCurrentProcess();
  SIZE_T least = 0;
  SIZE_T most = 0;
  const size_t more = pages.size() + kMiB;
  return GetLastError() == ERROR_WORKING_SET_QUOTA &&
         GetProcessWorkingSetSize(process, &least, &most) &&
         SetProcessWorkingSetSize(process, least + more, most + more) &&
         VirtualLock(pages.data(), pages.size());
}

void UnpinPages(MutableBytes pages) { VirtualUnlock(pages.data(), pages.size()); }

void DiscardPages(MutableBytes pages) {
  WithdrawPages(pages);
  UnpinPages(pages);
  VirtualAlloc(pages.data(), pages.size(), MEM_RESET, PAGE_READWRITE);
  UnpinPages(pages);  // Of pages that are not locked, this takes them out of the working set.
}

// No file is mapped here.
void ReplacePages(MutableBytes /*pages*/) {}

// Large pages need a privilege here, and cannot be asked for afterwards.
void PopulatePages(MutableBytes /*pages*/) {}

void MakeHugePage(uint8_t* /*start*/) {}

void AdviseHugePages(MutableBytes /*pages*/) {}

}  // namespace tensorkeep
