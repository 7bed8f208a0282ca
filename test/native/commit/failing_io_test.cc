#include <doctest/doctest.h>

#include <utility>

#include "crash_rig.h"

namespace tensorkeep {
namespace {

using Operation = SimulatedDisk::Operation;

constexpr int kErrors[] = {ENOSPC, EIO, EMFILE, EACCES};

// Fails the operation with a given number, and perhaps all later ones.
struct Fault {
  size_t at;
  bool lasting;
  int error = kErrors[at % std::size(kErrors)];
  size_t count = 0;

  bool operator()(const Operation& operation) {
    const size_t number = count++;
    if (number == at || (lasting && number > at))
      throw SystemError(error, operation.name, operation.path);
    return true;
  }

  bool struck() const { return count > at; }
};

}  // namespace

TEST_CASE("a failure of any operation of a save is reported, undone and survived") {
  size_t runs = 0;
  for (const Scenario scenario : kScenarios) {
    CrashRig rig(scenario);
    const auto start = rig.NewDisk();
    for (const bool lasting : {false, true}) {
      for (size_t at = 0;; ++at, ++runs) {
        const auto disk = start->AfterKill();
        Fault fault{at, lasting};
        disk->before = std::ref(fault);
        const std::optional<Error> error = rig.Save(*disk, rig.fresh, kTarget);
        disk->before = nullptr;
        if (!fault.struck()) break;
        CAPTURE(static_cast<int>(scenario));
        CAPTURE(lasting);
        CAPTURE(at);

        const Found found = rig.Look(*disk);
        if (!error) {
          CHECK(found == Found::kNew);  // Only the removal of the old one failed.
        } else {
          CHECK(error->code() == Code::kIo);
          CHECK(error->system_error() == fault.error);
          CHECK(std::string_view(error->what()).find(" /") != std::string_view::npos);
          // A disk that fails for good also prevents undoing.
          CHECK((found == rig.before() || (lasting && found == Found::kNew)));
          CHECK((lasting || Leftovers(*disk, kTarget).empty()));
        }
        CHECK(rig.engine.memory_stats().used == 0);
        for (const auto fate : {SimulatedDisk::Fate::kLost, SimulatedDisk::Fate::kKept}) {
          const Found later = rig.Look(*disk->AfterPowerLoss([&](size_t) { return fate; }));
          CHECK((later == Found::kNew || (error && later == rig.before())));
        }
        CHECK(rig.Recovers(*disk));
      }
    }
  }
  MESSAGE(runs, " failed saves");
  CHECK(runs > 300);
}

TEST_CASE("power loss while a failed commit is being undone loses nothing") {
  for (const Scenario scenario : kScenarios) {
    CrashRig rig(scenario);
    const auto disk = rig.NewDisk();
    bool placed = false;
    bool struck = false;
    disk->before = [&](const Operation& operation) {
      placed |= operation.path.ends_with(".new") &&
                operation.name == (scenario == Scenario::kOverwrite ? "exchange" : "rename");
      if (placed && operation.name == "sync" && !std::exchange(struck, true)) {
        throw SystemError(EIO, "sync", operation.path);
      }
      return true;
    };
    for (const auto& moment :
         CrashRig::Moments(*disk, [&] { CHECK(rig.Save(*disk, rig.fresh, kTarget)); })) {
      if (Leftovers(*moment, kTarget).empty()) continue;
      CrashRig::ForEachPowerLoss(*moment, 2, [&](SimulatedDisk& after) {
        const Found found = rig.Look(after);
        REQUIRE((found == Found::kNew || found == rig.before()));
      });
    }
    CHECK(rig.Look(*disk) == rig.before());
  }
}

TEST_CASE("a failure of any operation of a restore is reported as itself") {
  CrashRig rig(Scenario::kOverwrite);
  const auto disk = rig.NewDisk();
  for (size_t at = 0;; ++at) {
    Fault fault{at, false};
    disk->before = std::ref(fault);
    const std::optional<Code> code = CodeOf([&] { rig.Restore(*disk, kTarget, rig.old); });
    if (!fault.struck()) {
      CHECK(at > 15);
      break;
    }
    CHECK(code == Code::kIo);
    CHECK(rig.engine.memory_stats().used == 0);
  }
}

TEST_CASE("short reads and writes lose no byte") {
  CrashRig rig(Scenario::kFirstSave);
  SimulatedDisk disk;
  disk.most_bytes_per_call = 7;
  CHECK(rig.Recovers(disk));
}

TEST_CASE("without locks, leftovers stay, since they may be a live save's") {
  CrashRig rig(Scenario::kOverwrite);
  const auto disk = rig.NewDisk();
  disk->can_lock = false;
  const auto moments =
      CrashRig::Moments(*disk, [&] { CHECK(!rig.Save(*disk, rig.fresh, kTarget)); });
  CHECK(Leftovers(*disk, kTarget).empty());
  SimulatedDisk& killed = *moments[10];
  const std::vector<std::string> before = Leftovers(killed, kTarget);
  CHECK(!rig.Save(killed, rig.fresh, kTarget));
  CHECK(before.size() == 2);
  CHECK(Leftovers(killed, kTarget) == before);

  // A lock file alone is also what a sweep makes of a save that ends as it is listed.
  for (const std::string& name : before) {
    if (!name.ends_with(".lock")) RemoveTree(killed, JoinPath(ParentOf(kTarget), name));
  }
  CHECK(Leftovers(killed, kTarget).size() == 1);
  CHECK(!rig.Save(killed, rig.fresh, kTarget));
  CHECK(Leftovers(killed, kTarget).empty());
}

}  // namespace tensorkeep
