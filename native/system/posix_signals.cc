#include <array>
#include <atomic>
#include <csignal>

#include "base/error.h"
#include "base/mutex.h"
#include "system/signals.h"

namespace tensorkeep {
namespace {

Mutex mutex;

struct Watch {
  std::atomic<uint32_t> count = 0;
  std::atomic<void (*)(int)> forward_to = nullptr;
  std::atomic<void (*)(int, siginfo_t*, void*)> forward_with_details_to = nullptr;
  int users GUARDED_BY(mutex) = 0;
  struct sigaction before GUARDED_BY(mutex) {};
};

std::array<Watch, NSIG> watches;

void Count(int number, siginfo_t* details, void* context) {
  Watch& watch = watches[static_cast<size_t>(number)];
  ++watch.count;
  if (const auto forward_to = watch.forward_to.load()) forward_to(number);
  if (const auto forward_to = watch.forward_with_details_to.load())
    forward_to(number, details, context);
}

// Puts Count in front of the signal's handler, unless it is there. False if the system refuses.
bool InstallCount(int number, bool forward, Watch& watch) REQUIRES(mutex) {
  struct sigaction before {};
  sigaction(number, nullptr, &before);
  if (before.sa_sigaction == Count) return true;
  // Node's handler for listeners takes only the number, and Deno's takes the details too.
  const bool forwards = forward && before.sa_handler != SIG_DFL && before.sa_handler != SIG_IGN;
  const bool takes_details = (before.sa_flags & SA_SIGINFO) != 0;
  watch.before = before;
  watch.forward_to = forwards && !takes_details ? before.sa_handler : nullptr;
  watch.forward_with_details_to = forwards && takes_details ? before.sa_sigaction : nullptr;
  struct sigaction counting {};
  counting.sa_sigaction = Count;
  counting.sa_flags = SA_RESTART | SA_SIGINFO;
  sigfillset(&counting.sa_mask);
  return sigaction(number, &counting, nullptr) == 0;
}

}  // namespace

void StartCountingSignal(int number, bool forward) {
  const MutexLock lock(mutex);
  Watch& watch = watches.at(static_cast<size_t>(number));
  if (!InstallCount(number, forward, watch))
    throw Error(Code::kInvalidArgument, Concat("signal ", number, " cannot be caught"));
  ++watch.users;
}

void StopCountingSignal(int number, bool /*forward*/) {
  const MutexLock lock(mutex);
  Watch& watch = watches.at(static_cast<size_t>(number));
  if (--watch.users > 0) {
    // When its last listener goes, Node puts the default handler in the place of ours.
    InstallCount(number, true, watch);
    return;
  }
  struct sigaction now {};
  sigaction(number, nullptr, &now);
  if (now.sa_sigaction == Count) sigaction(number, &watch.before, nullptr);
}

uint32_t SignalCount(int number) { return watches.at(static_cast<size_t>(number)).count; }

}  // namespace tensorkeep
