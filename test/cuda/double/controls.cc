#include <utility>

#include "machine.h"

namespace tensorkeep::cuda {
using namespace test_double;
namespace {

void Control(const std::function<void(Machine&)>& change) {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.mutex);
  change(machine);
  machine.changed.notify_one();
}

}  // namespace

size_t doubleTakeViolations(char* text, size_t room) {
  Control([&](Machine& machine) { room = std::exchange(machine.violations, "").copy(text, room); });
  return room;
}

int64_t doubleCount(const char* name) {
  int64_t count = 0;
  Control([&](Machine& machine) { count = machine.counts[name]; });
  return count;
}

void doubleFail(const char* symbol, int64_t after, int64_t times, Result result) {
  Control([&](Machine& machine) { machine.failures[symbol] = {after, times, result}; });
}

void doubleAllowCopies(int64_t count) {
  Control([&](Machine& machine) { machine.copies_allowed = count; });
}

Result doubleLaunchKernel(StreamHandle stream, int64_t ms) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    using Clock = std::chrono::steady_clock;
    call.Queue(
        call.OwnStream(stream),
        {.due = ms < 0 ? Clock::time_point::max() : Clock::now() + std::chrono::milliseconds(ms)});
  });
}

Result doubleSetCapturing(StreamHandle stream, int capturing) {
  return Call::Make(__func__, Call::kContext,
                    [&](Call& call) { call.StreamOf(stream)->capturing = capturing != 0; });
}

void doubleEndKernels() {
  Control([](Machine& machine) {
    for (const std::shared_ptr<Stream>& stream : machine.streams) {
      for (Operation& operation : stream->queue) {
        if (operation.due == decltype(operation.due)::max()) operation.due = {};
      }
    }
  });
}

void doubleFault(int ordinal) {
  Control([&](Machine& machine) { machine.contexts.at(ordinal).faulted = true; });
}

}  // namespace tensorkeep::cuda
