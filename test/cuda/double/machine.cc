#include "machine.h"

#include <algorithm>
#include <thread>

namespace tensorkeep::cuda::test_double {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough that whoever does not wait finds nothing done.
constexpr auto kLatency = std::chrono::microseconds(300);

// Does the first operation of a stream, or says when to look again.
bool Advance(Machine& machine, Stream& stream, std::unique_lock<std::mutex>& lock,
             Clock::time_point& next) {
  if (stream.queue.empty()) return false;
  const Operation& first = stream.queue.front();
  if (!stream.context->faulted) {
    if (!std::ranges::all_of(first.after, &Mark::Reached)) return false;
    if (first.is_copy && machine.copies_allowed == 0) return false;
    if (first.due > Clock::now()) {
      next = std::min(next, first.due);
      return false;
    }
    if (first.is_copy && machine.copies_allowed > 0) --machine.copies_allowed;
    lock.unlock();
    if (first.run) first.run();
    lock.lock();
    if (first.is_copy) ++machine.counts["copiesDone"];
  }
  stream.queue.pop_front();
  ++stream.done;
  machine.progressed.notify_all();
  return true;
}

void RunStreams() {
  Machine& machine = TheMachine();
  std::unique_lock lock(machine.mutex);
  for (;;) {
    Clock::time_point next = Clock::now() + std::chrono::hours(1);
    bool advanced = false;
    // By index, since streams are made while one of them runs.
    for (size_t i = 0; i < machine.streams.size(); ++i)
      advanced |= Advance(machine, *machine.streams[i], lock, next);
    if (!advanced) machine.changed.wait_until(lock, next);
  }
}

Mark EndOf(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->done + stream->queue.size()};
}

}  // namespace

thread_local std::vector<PrimaryContext*> context_stack;
thread_local CaptureMode capture_mode = CaptureMode::kGlobal;

bool Mark::Reached() const { return stream == nullptr || stream->done >= count; }

Ranges::iterator FindRange(Ranges& ranges, uintptr_t start, size_t size) {
  auto found = ranges.upper_bound(start);
  if (found != ranges.begin() && start - std::prev(found)->first < std::prev(found)->second.size)
    return std::prev(found);
  return found != ranges.end() && found->first - start < size ? found : ranges.end();
}

Machine& TheMachine() {
  static auto* const machine = new Machine;
  return *machine;
}

void StartRunningStreams() { std::thread(RunStreams).detach(); }

Result Call::Make(const char* name, Needs needs, const std::function<void(Call&)>& body) {
  Call call(name);
  Machine& machine = call.machine;
  ++machine.counts[name];
  try {
    call.Require(needs == kNothing || machine.initialised, kNotInitialized, "before cuInit");
    if (needs >= kContext) {
      call.Require(!context_stack.empty() && call.context().retained > 0, kInvalidContext,
                   "no context is current");
    }
    if (needs == kNoCapture && capture_mode != CaptureMode::kRelaxed) {
      call.Require(std::ranges::none_of(machine.streams, &Stream::capturing), kCaptureUnsupported,
                   "it spoils a capture");
    }
    if (auto& [after, times, result] = machine.failures[name]; after-- <= 0 && times-- > 0)
      return result;
    body(call);
    return needs >= kContext && call.context().faulted ? kIllegalAddress : Result::kSuccess;
  } catch (Result result) {
    return result;
  }
}

void Call::Require(bool holds, Result otherwise, const char* violation) {
  if (holds) return;
  machine.violations.append(name_).append(": ").append(violation).append("\n");
  throw otherwise;
}

std::shared_ptr<Stream> Call::NewStream(bool blocking) {
  return machine.streams.emplace_back(std::make_shared<Stream>(Stream{&context(), blocking}));
}

std::shared_ptr<Stream> Call::StreamOf(StreamHandle handle) {
  thread_local std::map<PrimaryContext*, std::shared_ptr<Stream>> per_thread;
  if (const auto number = reinterpret_cast<uintptr_t>(handle); number <= 2) {
    std::shared_ptr<Stream>& implicit = number == 2 ? per_thread[&context()] : context().legacy;
    return implicit ? implicit : implicit = NewStream(true);
  }
  Require(machine.stream_handles.contains(handle), kInvalidHandle, "there is no such stream");
  return machine.stream_handles[handle];
}

std::shared_ptr<Stream> Call::OwnStream(StreamHandle handle) {
  std::shared_ptr<Stream> stream = StreamOf(handle);
  Require(stream->context == &context(), kInvalidHandle, "the stream is of another context");
  Require(!stream->capturing, kCaptureUnsupported, "the stream is capturing");
  return stream;
}

Mark Call::Queue(const std::shared_ptr<Stream>& stream, Operation operation) {
  for (const std::shared_ptr<Stream>& other : machine.streams) {
    const bool one_is_legacy = stream == context().legacy || other == context().legacy;
    if (other->context == &context() && one_is_legacy && other->blocking && stream->blocking)
      operation.after.push_back(EndOf(other));
  }
  operation.due = std::max(operation.due, Clock::now() + kLatency);
  stream->queue.push_back(std::move(operation));
  machine.changed.notify_one();
  return EndOf(stream);
}

void Call::WaitFor(const Mark& mark) {
  machine.progressed.wait(lock_, [&] { return mark.Reached(); });
}

bool Call::IsInUse(uintptr_t start) const {
  for (const std::shared_ptr<Stream>& stream : machine.streams) {
    for (const Operation& operation : stream->queue) {
      if (std::ranges::count(operation.uses, start) > 0) return true;
    }
  }
  return false;
}

}  // namespace tensorkeep::cuda::test_double
