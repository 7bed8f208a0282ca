#include <doctest/doctest.h>

#include "crash_rig.h"
#include "format/step_reader.h"
#include "simulated_store.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

const std::string kRun = "/runs/a";

// A run that by default keeps only its latest step. Its state has three chunks in two data files.
class RunRig : public Rig {
 public:
  // Each step changes the given chunks of the one before.
  explicit RunRig(std::vector<size_t> changing) : changing_(std::move(changing)) {}

  // Joins the engine's threads while the disk is still there. One may hold the last reference to a
  // job that is done, and through that the run's lock.
  ~RunRig() { engine.Configure({}); }

  State StateAt(size_t step) const {
    State state(1);
    // Large enough that padding is a small part of each file.
    for (size_t chunk = 0; chunk < 3; ++chunk)
      std::ranges::copy(Noise(chunk == 2 ? 2500 : 9000, chunk),
                        &state.arrays()[0][chunk * 135'000 + 2]);
    for (const size_t chunk : changing_)
      state.arrays()[0][chunk * 135'000 + 1] = static_cast<uint8_t>(step);
    return state;
  }

  SaveResult SaveStep(size_t step, std::optional<Error>* error = nullptr) {
    const State state = StateAt(step);
    SaveRequest request = state.StepRequest(run, step);
    if (keeps_two) request.staying_step = PathOf(step - 1);
    const auto job = Start(disk, std::move(request));
    const std::optional<Error> outcome = Finish(*job);
    if (error != nullptr) *error = outcome;
    return job->result();
  }

  RetentionResult PruneAfter(size_t step) {
    const auto job =
        StartRetention({.run = run, .expired = {OutlineOf(step - 1)}, .needed = {PathOf(step)}});
    REQUIRE(!Finish(*job));
    REQUIRE(!job->result().prune_error);
    return job->result();
  }

  static std::string PathOf(size_t step) { return Concat(kRun, "/", step); }
  static StepOutline OutlineOf(size_t step) { return {PathOf(step), {"default"}}; }

  bool IsWhole(SimulatedDisk& on, size_t step) {
    const StepFiles files = ReadStepFiles(on, PathOf(step));
    return files.is_sealed && !files.damage && !files.loss && files.metrics_text == "{}" &&
           !CodeOf([&] {
             if (Restore(on, PathOf(step) + "/default", StateAt(step)) != StateAt(step).arrays())
               throw Corrupt();
           });
  }

  void RotEveryFileOf(size_t step) {
    const std::string data = PathOf(step) + "/default/d";
    for (const std::string& name : disk.List(data)) {
      if (!name.ends_with(".index")) disk.Rot(JoinPath(data, name), 40);
    }
  }

  bool keeps_two = false;
  SimulatedDisk disk;
  std::shared_ptr<Run> run = std::make_shared<Run>(disk, kRun);

 private:
  std::vector<size_t> changing_;
};

// Saves step 2 and prunes step 1, and counts the power losses after which a step that is there is
// not whole, or the one that must be there is not.
size_t Violations(const std::vector<size_t>& changing, SyncFilter& syncs,
                  size_t* outcomes = nullptr) {
  RunRig rig(changing);
  REQUIRE(rig.SaveStep(1).committed);
  rig.disk.before = std::ref(syncs);
  auto moments = CrashRig::Moments(rig.disk, [&] { REQUIRE(rig.SaveStep(2).committed); });
  const size_t resolved_at = moments.size();
  rig.disk.before = std::ref(syncs);
  for (auto& moment :
       CrashRig::Moments(rig.disk, [&] { REQUIRE(!rig.PruneAfter(2).removed.empty()); }))
    moments.push_back(std::move(moment));
  moments.push_back(rig.disk.AfterKill());

  size_t violations = 0;
  for (size_t i = moments.size();
       i-- > (outcomes != nullptr ? 0 : resolved_at) && violations == 0;) {
    CrashRig::ForEachPowerLoss(*moments[i], 2, [&](SimulatedDisk& after) {
      if (violations > 0) return;
      if (outcomes != nullptr) ++*outcomes;
      const Run reopened(after, kRun);
      for (const size_t step : {1, 2}) {
        const bool must_be_there = step == (i < resolved_at ? 1 : 2);
        if ((must_be_there || after.Stat(RunRig::PathOf(step)).exists()) &&
            !rig.IsWhole(after, step))
          ++violations;
      }
      for (const std::string& name : after.List(kRun))
        violations += name != "1" && name != "2" && name != ".tensorkeep-writer";
    });
  }
  return violations;
}

}  // namespace

TEST_CASE(
    "power loss while a step is saved, linked and pruned leaves whole steps, thanks to every "
    "sync") {
  // With little changed, files are linked; with much, the one chunk that is left is copied.
  for (const std::vector<size_t>& changing : {std::vector<size_t>{2}, {0, 1}}) {
    SyncFilter all;
    size_t outcomes = 0;
    CHECK(Violations(changing, all, &outcomes) == 0);
    MESSAGE(outcomes, " outcomes, ", all.seen.size(), " syncs");
    for (const std::string& sync : all.seen) {
      SyncFilter without(sync);
      // Which chunks share a file depends on timing, so a run may have no use for a file of copies.
      const size_t violations = Violations(changing, without);
      CHECK_MESSAGE((violations > 0 || !without.seen.contains(sync)), sync);
    }
  }
}

TEST_CASE("a file that a user writes just before its step is renamed away is set aside too") {
  struct DiskWithLateWriter : SimulatedDisk {
    bool Rename(const std::string& from, const std::string& to) override {
      if (to.ends_with(".gone")) WriteDurably(*this, from + "/late", AsBytes("mine"));
      return SimulatedDisk::Rename(from, to);
    }
  } disk;
  Run run(disk, kRun);
  const std::string step = RunRig::PathOf(1);
  MakeDirectories(disk, step);
  WriteDurably(disk, step + "/_METADATA", AsBytes("{}"));
  CHECK(run.Remove(std::array{StepOutline{step}}).size() == 1);
  CHECK(ReadTextFile(disk, kRun + "/set-aside/1/late", kKiB) == "mine");
  CHECK(!disk.Stat(step).exists());
}

TEST_CASE("wherever the process is killed while it prunes, a user's file is in the step or aside") {
  for (const bool can_rename : {true, false}) {
    RunRig rig({});
    rig.SaveStep(1);
    rig.SaveStep(2);
    WriteDurably(rig.disk, RunRig::PathOf(1) + "/notes", AsBytes("mine"));
    rig.disk.can_rename_directories = can_rename;
    const auto moments = CrashRig::Moments(rig.disk, [&] { rig.PruneAfter(2); });
    REQUIRE(moments.size() > 5);
    for (const auto& disk : moments) {
      const Run reopened(*disk, kRun);
      CHECK((ReadTextFile(*disk, RunRig::PathOf(1) + "/notes", kKiB) == "mine" ||
             ReadTextFile(*disk, kRun + "/set-aside/1/notes", kKiB) == "mine"));
    }
  }
}

TEST_CASE("without hard links every step is written in full") {
  RunRig rig({});
  rig.disk.can_link = false;
  rig.SaveStep(1);
  const SaveResult second = rig.SaveStep(2);
  CHECK(second.written_bytes == second.stored_bytes);
  CHECK(!rig.PruneAfter(2).removed.empty());
  CHECK(rig.IsWhole(rig.disk, 2));
}

TEST_CASE(
    "rot in one bank spares the other, and the next step of the bank takes the other's data") {
  RunRig rig({});
  rig.keeps_two = true;
  for (const size_t step : {1, 2, 3, 4}) {
    const SaveResult result = rig.SaveStep(step);
    CHECK((result.written_bytes < result.stored_bytes) == (step > 2));
  }
  rig.RotEveryFileOf(3);
  CHECK((!rig.IsWhole(rig.disk, 1) && rig.IsWhole(rig.disk, 2) && rig.IsWhole(rig.disk, 4)));
  CHECK(rig.SaveStep(5).inherited_damage);
  CHECK(rig.IsWhole(rig.disk, 5));
  rig.RotEveryFileOf(4);
  CHECK(rig.IsWhole(rig.disk, 5));
}

TEST_CASE("a save fails if no copy of a chunk is sound, and the next writes it anew") {
  for (const bool keeps_two : {false, true}) {
    RunRig rig({});
    rig.keeps_two = keeps_two;
    rig.SaveStep(1);
    rig.SaveStep(2);
    rig.RotEveryFileOf(2);
    if (keeps_two) rig.RotEveryFileOf(1);
    std::optional<Error> error;
    CHECK(!rig.SaveStep(3, &error).committed);
    CHECK((error && error->code() == Code::kCorrupt));
    CHECK(rig.SaveStep(3).committed);
    CHECK(rig.IsWhole(rig.disk, 3));
  }
}

TEST_CASE("a mirror keeps its best step until it has the better one") {
  RunRig rig({2});
  const auto mirror = std::make_shared<Run>(rig.disk, "/mirror");
  for (const size_t step : {1, 2, 3, 4}) rig.SaveStep(step);
  for (const size_t step : {1, 2})
    REQUIRE(!rig.Finish(*rig.StartRetention({rig.run, mirror, RunRig::PathOf(step)})));
  const auto job = rig.StartRetention(
      {.run = rig.run,
       .mirror = mirror,
       .step = RunRig::PathOf(3),
       .expired = {RunRig::OutlineOf(1), RunRig::OutlineOf(2)},
       .needed = {RunRig::PathOf(3), RunRig::PathOf(4)},
       .rankings = {{{RunRig::PathOf(4)}, {RunRig::PathOf(1), RunRig::PathOf(2)}}}});
  REQUIRE(!rig.Finish(*job));
  CHECK((mirror->HoldsStep("/mirror/1") && mirror->HoldsStep("/mirror/2")));
}

TEST_CASE("a step that was pruned before its copy is skipped, and one that was lost is missed") {
  RunRig rig({2});
  const auto mirror = std::make_shared<Run>(rig.disk, "/mirror");
  for (const size_t step : {1, 2, 3}) rig.SaveStep(step);
  rig.run->Remove(std::array{RunRig::OutlineOf(1)});
  RemoveTree(rig.disk, RunRig::PathOf(2));
  const auto pruned = rig.StartRetention({rig.run, mirror, RunRig::PathOf(1)});
  CHECK((!rig.Finish(*pruned) && pruned->result().skipped));
  const auto error = rig.Finish(*rig.StartRetention({rig.run, mirror, RunRig::PathOf(2)}));
  CHECK((error && error->code() == Code::kNotFound));
}

TEST_CASE("with a mirror, a step is pruned from both runs, and only once the next is in both") {
  RunRig rig({2});
  SimulatedBucket bucket;
  SimulatedStore store(bucket);
  const auto mirror = std::make_shared<Run>(*store.repository, "s3://bucket/run");
  const auto retain = [&](size_t step, std::shared_ptr<Job> after = nullptr) {
    const auto job = rig.StartRetention({rig.run,
                                         mirror,
                                         RunRig::PathOf(step),
                                         {RunRig::OutlineOf(step - 1)},
                                         {RunRig::PathOf(step)}},
                                        std::move(after));
    return std::pair(rig.Finish(*job), job->result());
  };
  rig.SaveStep(1);
  REQUIRE(retain(1).second.mirrored);

  rig.SaveStep(2);
  store.fate = [](size_t) { return SimulatedStore::Fate::kRefused; };
  CHECK(retain(2).first);
  CHECK(rig.IsWhole(rig.disk, 1));
  store.fate = nullptr;

  const State state = rig.StateAt(2);
  const auto [error, skipped] =
      retain(2, rig.Start(rig.disk, state.StepRequest(rig.run, 2)));  // That save fails.
  CHECK((!error && !skipped.mirrored && rig.IsWhole(rig.disk, 1)));

  CHECK(retain(2).second.removed == std::vector{RunRig::PathOf(1)});
  CHECK((!rig.run->HoldsStep(RunRig::PathOf(1)) && !mirror->HoldsStep("s3://bucket/run/1")));
  CHECK(rig.Restore(*store.repository, "s3://bucket/run/2/default", state) == state.arrays());
}

}  // namespace tensorkeep
