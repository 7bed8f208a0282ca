#include "storage/lease.h"

#include <condition_variable>

#include "base/error.h"
#include "base/mutex.h"
#include "base/random_id.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr int kRenewalsPerLease = 6;

// The length of the lease that the object's holder has, or zero if it has no holder.
milliseconds TermOf(const ObjectInfo& object) {
  std::string_view writer = object.writer;
  constexpr uint64_t kLongest = 3'600'000;
  return milliseconds(std::min(ParseNumber(TakeUntil(writer, '-')).value_or(0), kLongest));
}

// The ETag of a lease that nobody renews, or "" if there is none. Nothing if its holder lives.
std::optional<std::string> AwaitLapse(ObjectStore& store, const std::string& url) {
  const std::optional<ObjectInfo> found = store.Head(url);
  if (!found) return "";
  const auto lapses = steady_clock::now() + TermOf(*found) - found->age;
  while (steady_clock::now() < lapses) {
    std::this_thread::sleep_for(std::min(TermOf(*found) / 20, milliseconds(500)));
    const std::optional<ObjectInfo> now = store.Head(url);
    if (!now || now->writer.empty()) return now ? now->etag : "";
    if (now->etag != found->etag) return std::nullopt;
  }
  return found->etag;
}

}  // namespace

// Shared with the renewing thread.
struct Lease::Holder {
  Holder(ObjectStore& in, std::string at) : store(in), url(std::move(at)) {}

  std::optional<ObjectInfo> Held() const {
    std::optional<ObjectInfo> object = store.Head(url);
    return object && object->writer == name ? object : std::nullopt;
  }

  // The contents are new each time, and so is the ETag.
  bool Write(const std::string& writer, const std::string& if_etag) const {
    return store.Put(url, AsBytes(RandomId()), {writer, if_etag}).written;
  }

  bool Take(const std::string& if_etag) const { return Write(name, if_etag) || Held(); }

  void KeepRenewing() {
    MutexLock lock(mutex);
    for (;;) {
      const auto due = steady_clock::now() + term / kRenewalsPerLease;
      while (!stopped && lock.WaitUntil(changed, due)) {
      }
      if (stopped) return;
      renewing = true;
      lock.Unlock();
      bool lost = false;
      try {
        const std::optional<ObjectInfo> object = Held();
        lost = !object;
        if (object) Write(name, object->etag);
      } catch (const std::exception&) {
        lost = false;  // It stays ours through an outage, unless someone takes it meanwhile.
      }
      lock.Lock();
      renewing = false;
      stopped |= lost;
      changed.notify_all();
    }
  }

  ObjectStore& store;
  const std::string url;
  const milliseconds term = store.lease();
  const std::string name = Concat(term.count(), "-", RandomId());

  Mutex mutex;
  std::condition_variable changed;
  bool stopped GUARDED_BY(mutex) = false;
  bool renewing GUARDED_BY(mutex) = false;
};

bool Lease::IsHeld(ObjectStore& store, const std::string& url) { return !AwaitLapse(store, url); }

std::unique_ptr<Lease> Lease::TryToTake(ObjectStore& store, const std::string& url) {
  const auto holder = std::make_shared<Holder>(store, url);
  const std::optional<std::string> etag = AwaitLapse(store, url);
  if (!etag || !holder->Take(*etag)) return nullptr;
  return std::unique_ptr<Lease>(new Lease(holder));
}

std::unique_ptr<Lease> Lease::Create(ObjectStore& store, const std::string& url) {
  const auto holder = std::make_shared<Holder>(store, url);
  if (!holder->Take("")) throw Error(Code::kIo, Concat("the store refuses to create ", url));
  return std::unique_ptr<Lease>(new Lease(holder));
}

Lease::Lease(std::shared_ptr<Holder> holder) : holder_(std::move(holder)) {
  StartThread({"tensorkeep-lock"}, [shared = holder_] { shared->KeepRenewing(); }).detach();
}

Lease::~Lease() {
  const MutexLock lock(holder_->mutex);
  holder_->stopped = true;
  holder_->changed.notify_all();
}

void Lease::Stop() {
  MutexLock lock(holder_->mutex);
  holder_->stopped = true;
  holder_->changed.notify_all();
  while (holder_->renewing) lock.Wait(holder_->changed);
}

void Lease::Confirm() {
  if (holder_->Held()) return;
  throw Error(Code::kAlreadyExists,
              Concat("another writer has taken over ", holder_->url, ", since this one was silent ",
                     "for ", holder_->term.count(), " ms; close this one"));
}

void Lease::Release() {
  Stop();
  // Not deleted, since not every store can make that depend on who holds it.
  if (const std::optional<ObjectInfo> object = holder_->Held()) holder_->Write("", object->etag);
}

}  // namespace tensorkeep
