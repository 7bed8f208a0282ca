#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "controls.h"

#define DRIVER_FUNCTION extern "C" __attribute__((visibility("default"))) Result

// The state of the test double.
namespace tensorkeep::cuda::test_double {

inline constexpr int kDevices = 4;
inline constexpr size_t kDeviceBytes = 256 << 20;
inline constexpr int kMaxPitch = 1 << 20;  // Small, so that tests can exceed it.

struct Stream;

// Reached when a stream has done so many operations.
struct Mark {
  std::shared_ptr<Stream> stream;
  size_t count = 0;

  bool Reached() const;
};

struct Operation {
  std::function<void()> run;
  bool is_copy = false;         // To or from the host.
  std::vector<uintptr_t> uses;  // The starts of allocations and registrations.
  std::vector<Mark> after;
  std::chrono::steady_clock::time_point due;
};

struct PrimaryContext {
  int retained = 0;
  bool faulted = false;
  size_t allocated = 0;
  std::shared_ptr<Stream> legacy;
};

struct Stream {
  PrimaryContext* context;
  bool blocking;  // Whether it takes turns with the legacy stream.
  bool capturing = false;
  std::deque<Operation> queue;
  size_t done = 0;
};

// An allocation on a device, or a registration on the host.
struct Range {
  size_t size;
  PrimaryContext* context;
  bool portable = false;
  uint64_t id = 0;
  std::unique_ptr<uint8_t[]> bytes;
};

using Ranges = std::map<uintptr_t, Range>;

// The first that overlaps, or the end.
Ranges::iterator FindRange(Ranges& ranges, uintptr_t start, size_t size = 1);

struct Machine {
  struct Failure {
    int64_t after;
    int64_t times;
    Result result;
  };

  std::mutex mutex;
  std::condition_variable changed;
  std::condition_variable progressed;
  bool initialised = false;
  std::array<PrimaryContext, kDevices> contexts;
  std::vector<std::shared_ptr<Stream>> streams;
  std::map<StreamHandle, std::shared_ptr<Stream>> stream_handles;
  std::map<EventHandle, std::pair<PrimaryContext*, Mark>> events;
  Ranges allocations;
  Ranges registrations;
  uint64_t last_id = 100;
  int64_t copies_allowed = -1;
  std::map<std::string, int64_t> counts;
  std::map<std::string, Failure> failures;
  std::string violations;
};

Machine& TheMachine();
void StartRunningStreams();

extern thread_local std::vector<PrimaryContext*> context_stack;
extern thread_local CaptureMode capture_mode;

// One call of the driver, under the machine's lock. What its methods throw, the call returns.
class Call {
 public:
  enum Needs { kNothing, kInit, kContext, kNoCapture };

  static Result Make(const char* name, Needs needs, const std::function<void(Call&)>& body);

  // Notes a violation unless `holds`.
  void Require(bool holds, Result otherwise, const char* violation);

  PrimaryContext& context() const { return *context_stack.back(); }
  std::shared_ptr<Stream> NewStream(bool blocking);
  std::shared_ptr<Stream> StreamOf(StreamHandle handle);
  std::shared_ptr<Stream> OwnStream(StreamHandle handle);  // Of the current context.
  Mark Queue(const std::shared_ptr<Stream>& stream, Operation operation);
  void WaitFor(const Mark& mark);
  bool IsInUse(uintptr_t start) const;

  Machine& machine = TheMachine();

 private:
  explicit Call(const char* name) : name_(name) {}

  const char* const name_;
  std::unique_lock<std::mutex> lock_{machine.mutex};
};

}  // namespace tensorkeep::cuda::test_double
