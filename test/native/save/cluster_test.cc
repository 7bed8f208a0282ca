#include <doctest/doctest.h>

#include <future>
#include <numeric>

#include "base/random_id.h"
#include "rig.h"
#include "simulated_disk.h"

namespace tensorkeep {
namespace {

// A test double of lib/cluster/worker for one save of several ranks in this process. It has no
// deadlines.
class Coordinator {
 public:
  explicit Coordinator(size_t ranks) : ranks_(ranks), worker_(service.Expect()) {
    // The service's lock is held here, so each request is served on a thread of its own.
    service.Attach(worker_, [this](uint32_t number) {
      serving_.push_back(std::async(std::launch::async, [this, number] {
        service.Answer(number, Serve(*service.Take(worker_, number)));
      }));
    });
  }

  ~Coordinator() { service.Retire(worker_, {Code::kIo, "the test has ended"}); }

  Service& service = Service::Named(RandomId());

 private:
  ServiceOutcome Serve(const ServiceRequest& request) {
    std::unique_lock lock(mutex_);
    const std::string& verb = request.verb;
    heard_[verb] = request.texts;
    reports_ += verb == "report" ? 1 : 0;
    changed_.notify_all();
    const auto has_failed = [&] {
      return heard_.contains("failed") || heard_.contains("withdraw");
    };
    const std::string awaited = verb == "awaitInvite" ? "invite" : "committed";
    if (verb == "gather") {
      changed_.wait(lock, [&] { return has_failed() || reports_ == ranks_ - 1; });
    } else if (verb == "awaitInvite" || verb == "report") {
      changed_.wait(lock, [&] { return has_failed() || heard_.contains(awaited); });
    } else {
      return {};
    }
    if (has_failed()) return {.error = Error(Code::kAborted, "another rank failed")};
    return {.reply = {verb == "gather" ? std::vector<std::string>() : heard_[awaited]}};
  }

  const size_t ranks_;
  const uint32_t worker_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::vector<std::string>> heard_;
  size_t reports_ = 0;
  std::vector<std::future<void>> serving_;
};

// Each rank has an engine of its own, and its own copy of the state.
std::vector<std::optional<Error>> SaveTogether(SimulatedDisk& disk,
                                               const std::vector<State>& states) {
  std::vector<size_t> ranks(states.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  Coordinator coordinator(ranks.size());
  std::deque<Rig> rigs(ranks.size());
  std::vector<std::shared_ptr<Job>> jobs;
  for (const size_t rank : ranks) {
    SaveRequest request = states[rank].Request("/together", true, ranks, rank);
    request.cluster = {&coordinator.service, 0, rank == 0, "the same"};
    jobs.push_back(rigs[rank].Start(disk, std::move(request)));
  }
  std::vector<std::optional<Error>> errors;
  for (const size_t rank : ranks) errors.push_back(rigs[rank].Finish(*jobs[rank]));
  return errors;
}

TEST_CASE("ranks publish one checkpoint together, or all fail and leave the old one") {
  SimulatedDisk disk;
  const State state(1, 9 * kMiB);
  for (const auto& error : SaveTogether(disk, {state, state, state})) CHECK(!error);
  CHECK(Rig().Restore(disk, "/together", state) == state.arrays());

  const State next(2, 9 * kMiB);
  const auto errors = SaveTogether(disk, {next, next, State(3, 9 * kMiB)});
  REQUIRE(std::ranges::all_of(errors, &std::optional<Error>::has_value));
  CHECK(errors[0]->code() == Code::kMismatch);
  CHECK(Rig().Restore(disk, "/together", state) == state.arrays());
  CHECK(Leftovers(disk, "/together").empty());
}

}  // namespace
}  // namespace tensorkeep
