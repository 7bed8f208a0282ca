#include "storage/object_store.h"

#include <algorithm>

#include "system/thread.h"

namespace tensorkeep {

std::vector<ObjectInfo> ListObjects(ObjectStore& store, const std::string& prefix, bool shallow,
                                    const std::function<bool(const ObjectInfo&)>& enough) {
  std::vector<ObjectInfo> all;
  std::string next;
  do {
    ObjectStore::Page page = store.List(prefix, shallow, next);
    next = enough && std::ranges::any_of(page.objects, enough) ? "" : page.next;
    std::ranges::move(page.objects, std::back_inserter(all));
  } while (!next.empty());
  return all;
}

void SeveralAtOnce(size_t count, const std::function<void(size_t)>& work) {
  constexpr size_t kAtOnce = 16;
  ParallelFor(count, kAtOnce, work);
}

void AllAtOnce(const std::vector<std::function<void()>>& calls) {
  SeveralAtOnce(calls.size(), [&](size_t i) { calls[i](); });
}

void DeleteObjects(ObjectStore& store, const std::vector<std::string>& urls) {
  SeveralAtOnce(urls.size(), [&](size_t i) { store.Delete(urls[i], ""); });
}

}  // namespace tensorkeep
