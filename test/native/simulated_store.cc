#include "simulated_store.h"

#include <doctest/doctest.h>

#include <condition_variable>
#include <utility>

#include "base/error.h"
#include "codec/crc32c.h"

namespace tensorkeep {

bool SimulatedStore::Request(const std::function<void()>& effect) {
  const size_t number = requests++;
  const Fate chosen = fate ? fate(number) : Fate::kServed;
  const auto apply = [&] {
    const std::lock_guard lock(bucket_.mutex);
    effect();
  };
  if (chosen != Fate::kRefused) apply();
  if (chosen == Fate::kServed) return false;
  if (chosen != Fate::kRepeated) throw Error(Code::kIo, "a simulated failure");
  if (before_repeat) before_repeat();
  apply();
  return true;
}

std::optional<ObjectInfo> SimulatedStore::InfoOf(const std::string& url) const {
  const auto found = bucket_.objects.find(url);
  if (found == bucket_.objects.end()) return std::nullopt;
  const auto& [bytes, writer, written_at] = found->second;
  return ObjectInfo{url, bytes.size(), Concat(std::hash<std::string>()(bytes)),
                    std::chrono::hours(bucket_.now - written_at), writer};
}

std::optional<ObjectInfo> SimulatedStore::Head(const std::string& url) {
  std::optional<ObjectInfo> info;
  Request([&] { info = InfoOf(url); });
  return info;
}

std::optional<ObjectInfo> SimulatedStore::Get(const std::string& url, uint64_t offset,
                                              MutableBytes into) {
  std::optional<ObjectInfo> info;
  Request([&] {
    info = InfoOf(url);
    if (info && offset < info->size)
      bucket_.objects[url].bytes.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  });
  return info;
}

ObjectStore::PutResult SimulatedStore::Put(const std::string& url, Bytes bytes,
                                           const PutOptions& options) {
  PutResult result;
  result.repeated = Request([&] {
    result.written =
        !options.if_etag || *options.if_etag == InfoOf(url).value_or(ObjectInfo()).etag;
    if (result.written)
      bucket_.objects[url] = {std::string(AsText(bytes)), options.writer, bucket_.now};
  });
  return result;
}

ObjectStore::PutResult SimulatedStore::Copy(const std::string& from, uint64_t size,
                                            const std::string& to, const PutOptions& options) {
  std::string bytes(size, '\0');
  return Get(from, 0, AsMutableBytes(bytes)) ? Put(to, AsBytes(bytes), options) : PutResult();
}

ObjectStore::Page SimulatedStore::List(const std::string& prefix, bool shallow,
                                       const std::string& page) {
  Page result;
  Request([&] {
    result = {};
    for (const auto& [url, object] : bucket_.objects) {
      if (!url.starts_with(prefix) || url < page) continue;
      const size_t slash = shallow ? url.find('/', prefix.size()) : std::string::npos;
      ObjectInfo info =
          slash == std::string::npos ? *InfoOf(url) : ObjectInfo{url.substr(0, slash + 1)};
      info.writer.clear();
      if (!result.objects.empty() && result.objects.back().url == info.url) continue;
      if (result.objects.size() == bucket_.page_size) {
        result.next = url;
        break;
      }
      result.objects.push_back(info);
    }
  });
  return result;
}

void SimulatedStore::Delete(const std::string& url, const std::string& /*if_etag*/) {
  Request([&] { bucket_.objects.erase(url); });
}

std::string SimulatedStore::BeginUpload(const std::string& url) {
  Request([&] { bucket_.uploads[url] = ""; });
  return url;
}

std::string SimulatedStore::UploadPart(const std::string& /*url*/, const std::string& upload,
                                       size_t part, uint64_t /*offset*/, Bytes bytes,
                                       uint32_t crc32c) {
  if (crc32c != Crc32c(bytes)) throw Error(Code::kIo, "the part does not match its checksum");
  bool added = false;
  Request([&] {
    if (!bucket_.uploads.contains(upload)) throw Error(Code::kIo, "no such upload");
    if (!std::exchange(added, true)) bucket_.uploads[upload] += AsText(bytes);
  });
  return Concat(part);
}

bool SimulatedStore::FinishUpload(const std::string& url, const std::string& upload,
                                  const std::vector<std::string>& /*receipts*/) {
  bool known = false;
  Request([&] {
    const auto parts = bucket_.uploads.extract(upload);
    known = !parts.empty();
    if (known) bucket_.objects[url] = {parts.mapped(), "", bucket_.now};
  });
  return known;
}

void SimulatedStore::AbortUploads(const std::string& url) {
  Request([&] { bucket_.uploads.erase(url); });
}

std::function<SimulatedStore::Fate(size_t)> DieAt(size_t request) {
  return [request](size_t number) {
    return number < request ? SimulatedStore::Fate::kServed : SimulatedStore::Fate::kRefused;
  };
}

Traffic MeasureTraffic(SimulatedStore& store, size_t expected, const std::function<void()>& work) {
  Traffic traffic;
  for (const int patience : {3, 20, 100, 400}) {
    std::mutex mutex;
    std::condition_variable served;
    traffic = {};
    store.fate = [&](size_t /*number*/) {
      std::unique_lock lock(mutex);
      const Traffic mine = {++traffic.requests, traffic.round_trips};
      const auto is_served = [&] { return traffic.round_trips > mine.round_trips; };
      if (!served.wait_for(lock, std::chrono::milliseconds(patience), is_served) &&
          traffic.requests == mine.requests) {
        ++traffic.round_trips;
        served.notify_all();
      }
      served.wait(lock, is_served);
      return SimulatedStore::Fate::kServed;
    };
    work();
    store.fate = nullptr;
    if (traffic.round_trips <= expected) break;
  }
  return traffic;
}

void ForEachRequest(const std::function<size_t(size_t)>& attempt, size_t stride) {
  for (size_t request = 0;; request += stride) {
    CAPTURE(request);
    if (attempt(request) > request) continue;
    REQUIRE(request > 3);
    return;
  }
}

}  // namespace tensorkeep
