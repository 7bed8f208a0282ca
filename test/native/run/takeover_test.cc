// A run changes hands while its writer is frozen.
#include <doctest/doctest.h>

#include <future>

#include "commit/store_upkeep.h"
#include "simulated_disk.h"
#include "simulated_store.h"
#include "step_writer.h"
#include "storage/lease.h"

namespace tensorkeep {
namespace {

const std::string kLeasedRun = "s3://bucket/run";
const std::string kContested = kLeasedRun + "/7";
constexpr int kReplaced = 1;
constexpr int kSuccessor = 2;

// A writer that saves on a thread of its own, and is frozen as one of its requests is on its way.
class FrozenWriter {
 public:
  FrozenWriter(SimulatedBucket& bucket, size_t request, bool dies, bool stages = false)
      : store_(bucket) {
    if (stages) writer_.stages_on = &store_;
    const size_t frozen_at = store_.requests + request;
    store_.fate = [this, frozen_at, dies](size_t number) {
      if (number == frozen_at) stopped_.set_value();
      if (number >= frozen_at) std::shared_future<void>(woken_).wait();
      return dies && number > frozen_at ? SimulatedStore::Fate::kRefused
                                        : SimulatedStore::Fate::kServed;
    };
    outcome_ = std::async(std::launch::async, [this, frozen_at] {
      const size_t before = store_.requests;
      const std::optional<Code> code = writer_.Save(kContested, kReplaced);
      requests = store_.requests - before;
      if (store_.requests <= frozen_at) stopped_.set_value();
      return code;
    });
    has_stopped_.wait();
  }

  ~FrozenWriter() { Wake(); }

  // Lets the save end, and returns the code of its failure.
  std::optional<Code> Wake() {
    if (outcome_.valid()) {
      wake_.set_value();
      code_ = outcome_.get();
    }
    return code_;
  }

  size_t requests = 0;

 private:
  SimulatedStore store_;
  StepWriter writer_{*store_.repository, kLeasedRun};
  std::promise<void> stopped_;
  std::future<void> has_stopped_ = stopped_.get_future();
  std::promise<void> wake_;
  const std::shared_future<void> woken_ = wake_.get_future();
  std::future<std::optional<Code>> outcome_;
  std::optional<Code> code_;
};

int FindContested(SimulatedBucket& bucket) {
  SimulatedStore store(bucket);
  const int found = StepWriter::Find(*store.repository, kContested);
  if (found > 0) REQUIRE(StepWriter::IsWhole(*store.repository, kContested, found));
  return found;
}

TEST_CASE("a writer on a store that is replaced at any request commits nothing after that") {
  for (const int way : {0, 1, 2, 3}) {
    const bool dies = way % 2 == 1;
    const bool stages = way / 2 == 1;
    for (const bool successor_is_first : {false, true}) {
      for (const bool save_has_lapsed : {false, true}) {
        CAPTURE(way);
        CAPTURE(successor_is_first);
        ForEachRequest([&](size_t request) {
          SimulatedBucket bucket;
          FrozenWriter old(bucket, request, dies, stages);
          if (save_has_lapsed) {
            bucket.PassTime();
          } else {
            const std::lock_guard lock(bucket.mutex);
            bucket.objects[kLeasedRun + "/.tensorkeep-writer"].written_at = -1;
          }
          const int before = FindContested(bucket);
          SimulatedStore store(bucket);
          StepWriter successor(*store.repository, kLeasedRun);
          int expected = FindContested(bucket);
          REQUIRE((expected == kReplaced || (expected == 0 && before == 0)));
          const bool has_committed = expected == kReplaced;
          if (!has_committed && successor_is_first) {
            REQUIRE(!successor.Save(kContested, kSuccessor));
            expected = kSuccessor;
          }
          const bool failed = old.Wake().has_value();
          REQUIRE((failed != has_committed || (failed && dies)));
          REQUIRE(FindContested(bucket) == expected);
          if (expected == 0) {
            if (!dies) REQUIRE(bucket.objects.size() == 1);
            REQUIRE(!successor.Save(kContested, expected = kSuccessor));
          }
          bucket.PassTime();
          store.repository->Sweep(kLeasedRun, false);
          REQUIRE(FindContested(bucket) == expected);
          for (const auto& [url, object] : bucket.objects) REQUIRE(!StoreScratch::Of(url));
          return old.requests;
        });
      }
    }
  }
}

TEST_CASE("a held-up write of a replaced writer may arrive at any request of its successor") {
  SimulatedBucket unused;
  FrozenWriter whole(unused, 1000, false);
  whole.Wake();
  size_t rejected = 0;
  for (size_t held = 0; held < whole.requests; ++held) {
    CAPTURE(held);
    // Most can go wrong from the early flag to the marker, so the other requests get a sample.
    SimulatedBucket probe;
    const FrozenWriter stopped(probe, held, true);
    SimulatedStore prober(probe);
    const bool is_committing = Survey::Of(prober, kContested).hidden();
    for (const bool dies : {false, true}) {
      CAPTURE(dies);
      ForEachRequest(
          [&](size_t request) -> size_t {
            SimulatedBucket bucket;
            FrozenWriter old(bucket, held, dies);
            bucket.PassTime();
            SimulatedStore store(bucket);
            std::atomic<int> seen = 0;
            store.fate = [&](size_t number) {
              if (number != request) return SimulatedStore::Fate::kServed;
              old.Wake();
              SimulatedStore reader(bucket);
              seen = StepWriter::Find(*reader.repository, kContested);
              return SimulatedStore::Fate::kServed;
            };
            StepWriter successor(*store.repository, kLeasedRun);
            const bool has_committed = FindContested(bucket) == kReplaced;
            if (!has_committed) REQUIRE(!successor.Save(kContested, kSuccessor));
            const bool failed = old.Wake().has_value();
            rejected += failed;
            REQUIRE((failed != has_committed || (failed && dies)));
            REQUIRE(seen != StepWriter::kDamaged);
            REQUIRE((seen != kReplaced || has_committed));
            REQUIRE(FindContested(bucket) == (has_committed ? kReplaced : kSuccessor));
            return store.requests;
          },
          is_committing ? 1 : 9);
    }
  }
  CHECK(rejected > 500);
}

TEST_CASE("a replaced writer that wakes spoils no copy of the same step in a mirror") {
  size_t held = 50;
  ForEachRequest([&](size_t request) -> size_t {
    std::optional<SimulatedBucket> bucket;
    std::optional<FrozenWriter> old;
    // Counts back to the request that is its marker.
    for (;; --held) {
      old.reset();
      old.emplace(bucket.emplace(), held, false);
      if (FindContested(*bucket) == StepWriter::kAbsent) break;
    }
    bucket->PassTime();
    SimulatedStore store(*bucket);
    StepWriter successor(*store.repository, kLeasedRun);
    const size_t before = store.requests;
    store.fate = [&](size_t number) {
      if (number == before + request) old->Wake();
      return SimulatedStore::Fate::kServed;
    };
    REQUIRE(!successor.Save(kContested, kReplaced));
    REQUIRE(old->Wake() == Code::kAlreadyExists);
    REQUIRE(FindContested(*bucket) == kReplaced);
    return store.requests - before;
  });
}

TEST_CASE("the new writer of a run leaves alone another process's plain save in its directory") {
  SimulatedBucket bucket;
  SimulatedStore store(bucket);
  const auto plain = store.repository->NewTransaction(kLeasedRun + "/best", {});
  plain->Begin();
  plain->MarkComplete();
  const StepWriter writer(*store.repository, kLeasedRun);
  plain->Commit();
  plain->End();
  CHECK(store.repository->HoldsStep(kLeasedRun + "/best"));
}

TEST_CASE("a writer without locks that is replaced at any operation commits nothing after that") {
  for (const bool can_rename : {true, false}) {
    CAPTURE(can_rename);
    ForEachRequest([&](size_t operation) -> size_t {
      SimulatedDisk disk;
      disk.can_lock = false;
      disk.can_rename_directories = can_rename;
      // A view of its own, since the threads of one process keep out of each other's commits.
      SimulatedDisk::View other_host(disk);
      StepWriter old(disk, "/run");
      std::optional<StepWriter> successor;
      int at_takeover = 0;
      std::atomic<size_t> count = 0;
      disk.latency = [&](const SimulatedDisk::Operation& next) {
        if (!next.changes || count++ != operation) return;
        old.lock().Release();  // The same to others as a lease that has lapsed.
        successor.emplace(*other_host.repository, "/run");
        at_takeover = StepWriter::Find(*other_host.repository, "/run/7");
      };
      const bool failed = old.Save("/run/7", kReplaced).has_value();
      disk.latency = nullptr;
      if (!successor) return count;
      // In place, the old writer's other threads go on copying files, which it removes as it fails.
      if (!can_rename && at_takeover == StepWriter::kDamaged) at_takeover = 0;
      REQUIRE(StepWriter::Find(disk, "/run/7") == at_takeover);
      REQUIRE((at_takeover == kReplaced || (failed && at_takeover == 0)));
      if (at_takeover == 0) REQUIRE(!successor->Save("/run/7", at_takeover = kSuccessor));
      REQUIRE(StepWriter::IsWhole(disk, "/run/7", at_takeover));
      return count;
    });
  }
}

TEST_CASE("a lease on a disk lapses by the newcomer's clock, and survives its directory") {
  SimulatedDisk disk;
  disk.can_lock = false;
  MakeDirectories(disk, "/run");
  WriteDurably(disk, "/run/.tensorkeep-writer", AsBytes(std::string("20-dead\n1 another host\n")));
  CHECK(!disk.repository->IsRunLocked("/run/.tensorkeep-writer"));
  StepWriter first(disk, "/run");
  RemoveTree(disk, "/run");
  CHECK(!first.Save("/run/1", kReplaced));
  RemoveTree(disk, "/run");
  StepWriter second(disk, "/run");
  CHECK(first.Save("/run/2", kReplaced) == Code::kAlreadyExists);
  first.lock().Release();
  CHECK(!second.Save("/run/2", kSuccessor));
  CHECK(disk.List("/run") == std::vector<std::string>{".tensorkeep-writer", "2"});
}

TEST_CASE("of two who take a free lease on a disk, one gets it, however they interleave") {
  ForEachRequest([](size_t operation) {
    SimulatedDisk disk;
    const auto first = LeaseRecord::On(disk, "/lease");
    const auto second = LeaseRecord::On(disk, "/lease");
    REQUIRE(first->Write("", ""));
    const std::string etag = first->Read()->etag;
    size_t count = 0;
    bool second_won = false;
    disk.latency = [&](const SimulatedDisk::Operation&) {
      if (count++ == operation) second_won = second->Write("second", etag);
    };
    const bool first_won = first->Write("first", etag);
    disk.latency = nullptr;
    REQUIRE(first_won != second_won);
    REQUIRE(first->Read()->writer == (first_won ? "first" : "second"));
    REQUIRE(disk.List("/").size() == 1);
    return count;
  });
}

}  // namespace
}  // namespace tensorkeep
