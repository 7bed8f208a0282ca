#include "system/service.h"

#include <doctest/doctest.h>

#include <future>

#include "base/random_id.h"
#include "system/abort_scope.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

TEST_CASE("a request whose memory is lent outlasts its worker's retirement, but not its thread") {
  Service& service = Service::Named(RandomId());
  const uint32_t worker = service.Expect();
  service.Attach(worker, [](uint32_t /*request*/) {});
  std::optional<ServiceOutcome> plain;
  std::optional<ServiceOutcome> lent;
  service.Take(worker, service.Send({"a"}, [&](ServiceOutcome outcome) { plain = outcome; }));
  const uint32_t request = service.Send({"b"}, [&](ServiceOutcome outcome) { lent = outcome; });
  service.Take(worker, request);
  REQUIRE(service.Lend(request) != nullptr);

  service.Retire(worker, {Code::kIo, "stopped"});
  CHECK(plain.has_value());
  CHECK(!lent.has_value());
  service.Retire(worker, {Code::kIo, "ended"}, /*has_ended=*/true);
  CHECK(lent.value_or(ServiceOutcome()).interrupted);
  CHECK(service.Lend(request) == nullptr);
}

TEST_CASE("a worker hears of an abort, also of work on the threads of ParallelFor") {
  Service& service = Service::Named(RandomId());
  const uint32_t worker = service.Expect();
  std::array<std::promise<uint32_t>, 2> told;
  service.Attach(worker,
                 [&, count = 0](uint32_t request) mutable { told.at(count++).set_value(request); });
  AbortScope::Flag aborted = false;
  const auto calling = std::async(std::launch::async, [&] {
    const AbortScope scope(&aborted);
    ParallelFor(
        1, 1, [&](size_t /*i*/) { service.Call({"wait"}); }, AllowedCores());
  });
  const uint32_t request = told[0].get_future().get();
  service.Take(worker, request);
  CHECK(!service.IsAborted(request));
  aborted = true;
  CHECK(told[1].get_future().get() == request);
  CHECK(service.IsAborted(request));
  service.Answer(request, {});
  calling.wait();
  service.Retire(worker, {Code::kIo, "the test has ended"});
}

}  // namespace
}  // namespace tensorkeep
