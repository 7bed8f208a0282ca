#include "storage/object_store.h"

#include <algorithm>

#include "system/thread.h"

namespace tensorkeep {

std::optional<Error> RefusalOf(const std::function<void()>& call) {
  try {
    call();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != Code::kIo) throw;
    return error;
  }
}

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

bool AreSameObjects(std::span<const ObjectInfo> a, std::span<const ObjectInfo> b) {
  const auto is_same = [](const ObjectInfo& x, const ObjectInfo& y) {
    return x.url == y.url && x.etag == y.etag;
  };
  return std::is_permutation(a.begin(), a.end(), b.begin(), b.end(), is_same);
}

void SeveralAtOnce(size_t count, const std::function<void(size_t)>& work) {
  constexpr size_t kAtOnce = 16;
  ParallelFor(count, kAtOnce, work);
}

void AllAtOnce(const std::vector<std::function<void()>>& calls) {
  constexpr size_t kAtOnce = 32;
  std::vector<FirstFailure> failures(calls.size());
  ParallelFor(calls.size(), kAtOnce, [&](size_t i) { failures[i].Catch(calls[i]); });
  for (FirstFailure& failure : failures) failure.Rethrow();
}

void DeleteObjects(ObjectStore& store, const std::vector<std::string>& urls) {
  SeveralAtOnce(urls.size(), [&](size_t i) { store.Delete(urls[i], ""); });
}

}  // namespace tensorkeep
