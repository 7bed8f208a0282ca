// Windows has no signals. These are the events of its console, by the numbers that Node gives them.
#include <atomic>

#include "system/signals.h"
#include "system/win32.h"

namespace tensorkeep {
namespace {

struct ConsoleWatch {
  DWORD event;
  int signal;
  std::atomic<uint32_t> count = 0;
  std::atomic<int> users = 0;
  std::atomic<int> forwarding_users = 0;
};

ConsoleWatch console_watches[] = {
    {CTRL_CLOSE_EVENT, 1},   // SIGHUP
    {CTRL_C_EVENT, 2},       // SIGINT
    {CTRL_BREAK_EVENT, 21},  // SIGBREAK
};

// Null for a signal that never comes.
ConsoleWatch* WatchFor(int signal) {
  for (ConsoleWatch& watch : console_watches) {
    if (watch.signal == signal) return &watch;
  }
  return nullptr;
}

// Runs on a thread of its own. FALSE passes the event on to the handlers that came before, Node's
// among them, and the last of those ends the process.
BOOL WINAPI CountConsoleEvent(DWORD event) {
  for (ConsoleWatch& watch : console_watches) {
    if (watch.event != event || watch.users == 0) continue;
    ++watch.count;
    if (watch.forwarding_users > 0) return FALSE;
    // The process ends when this returns, or else a few seconds later.
    if (event == CTRL_CLOSE_EVENT) Sleep(INFINITE);
    return TRUE;
  }
  return FALSE;
}

}  // namespace

void StartCountingSignal(int number, bool forward) {
  [[maybe_unused]] static const BOOL installed = SetConsoleCtrlHandler(CountConsoleEvent, TRUE);
  ConsoleWatch* const watch = WatchFor(number);
  if (watch == nullptr) return;
  if (forward) ++watch->forwarding_users;
  ++watch->users;
}

void StopCountingSignal(int number, bool forward) {
  ConsoleWatch* const watch = WatchFor(number);
  if (watch == nullptr) return;
  --watch->users;
  if (forward) --watch->forwarding_users;
}

uint32_t SignalCount(int number) {
  const ConsoleWatch* const watch = WatchFor(number);
  return watch == nullptr ? 0 : watch->count.load();
}

}  // namespace tensorkeep
