// What ReadStep finds while steps come and go, and the small files that lie beside them.
#include <doctest/doctest.h>

#include "commit/foreign_files.h"
#include "crash_rig.h"
#include "simulated_store.h"
#include "step_writer.h"

namespace tensorkeep {
namespace {

const std::string kReadRun = "s3://bucket/run";
const std::string kReadStep = kReadRun + "/7";

// Each state that a bucket is in while `work` goes on.
std::vector<SimulatedBucket> StatesOf(SimulatedBucket& bucket, SimulatedStore& store,
                                      const std::function<void()>& work) {
  std::vector<SimulatedBucket> states;
  const auto note = [&](size_t /*number*/) {
    const std::lock_guard lock(bucket.mutex);
    if (states.empty() || states.back().objects != bucket.objects) states.push_back(bucket);
    return SimulatedStore::Fate::kServed;
  };
  store.fate = note;
  work();
  store.fate = nullptr;
  note(0);
  return states;
}

// Has the bucket go from each state to each later one, at each request of `read`.
void ReadAcross(const std::vector<SimulatedBucket>& states,
                const std::function<void(Repository&)>& read) {
  for (size_t from = 0; from < states.size(); ++from) {
    for (size_t to = from + 1; to < states.size(); ++to) {
      for (size_t request = 0, count = 1; request < count; ++request) {
        INFO("from ", from, " to ", to, " at ", request);
        SimulatedBucket bucket = states[from];
        SimulatedStore store(bucket);
        store.fate = [&](size_t number) {
          const std::lock_guard lock(bucket.mutex);
          if (number == request) bucket.objects = states[to].objects;
          return SimulatedStore::Fate::kServed;
        };
        read(*store.repository);
        count = store.requests;
      }
    }
  }
}

TEST_CASE("a step on a store is sound or absent, however a reader meets its save and removal") {
  SimulatedBucket bucket;
  SimulatedStore store(bucket);
  StepWriter writer(*store.repository, kReadRun);
  const auto states = StatesOf(bucket, store, [&] {
    REQUIRE(!writer.Save(kReadStep, 1));
    store.repository->RemoveSteps({&kReadStep, 1}, nullptr);
    REQUIRE(!writer.Save(kReadStep, 2));
  });
  std::set<int> found;
  ReadAcross(states, [&](Repository& reader) {
    const int version = StepWriter::Find(reader, kReadStep);
    if (version == StepWriter::kDamaged) FAIL("it is called damaged");
    found.insert(version);
  });
  CHECK(found == std::set{0, 1, 2});
}

TEST_CASE("a step of Orbax's on a store is found without a marker, until its removal begins") {
  SimulatedBucket bucket;
  for (const auto& [name, text] : StepWriter::FilesOf(1))
    bucket.objects[JoinPath(kReadStep, name)] = {text};
  SimulatedStore store(bucket);
  CHECK(store.repository->ReadStep(kReadStep).step_text == "1");
  const auto states = StatesOf(bucket, store, [&] {
    store.repository->RemoveSteps({&kReadStep, 1}, nullptr);
  });
  ReadAcross(states, [&](Repository& reader) {
    const StepFiles step = reader.ReadStep(kReadStep);
    if (step.names.empty()) return;
    REQUIRE(step.step_text == "1");
    REQUIRE(step.inner_names.at("item").size() == 2);
  });
}

TEST_CASE("a committed step on a store that has lost a file is damaged, and is not saved over") {
  SimulatedBucket bucket;
  SimulatedStore store(bucket);
  StepWriter writer(*store.repository, kReadRun);
  REQUIRE(!writer.Save(kReadStep, 1));
  bucket.objects.erase(JoinPath(kReadStep, kOrbaxStepFile));
  CHECK(StepWriter::Find(*store.repository, kReadStep) == StepWriter::kDamaged);
  CHECK(writer.Save(kReadStep, 2) == Code::kAlreadyExists);
}

TEST_CASE("a step is sound or absent, however a reader meets its commit and removal in place") {
  const std::string path = "/run/7";
  SimulatedDisk disk;
  disk.can_rename_directories = false;
  StepWriter writer(disk, "/run");
  const auto states = CrashRig::Moments(disk, [&] {
    REQUIRE(!writer.Save(path, 1));
    disk.repository->RemoveSteps({&path, 1}, nullptr);
  });
  std::set<int> found;
  for (size_t from = 0; from < states.size(); from += 3) {
    for (size_t to = from + 1; to < states.size(); to += 1 + (to - from) / 2) {
      for (size_t operation = 0, count = 1; operation < count; operation += 2) {
        INFO("from ", from, " to ", to, " at ", operation);
        SimulatedDisk::View view(*states[from]);
        count = 0;
        view.before = [&] {
          if (count++ == operation) view.disk = states[to].get();
        };
        const int version = StepWriter::Find(*view.repository, path);
        if (version == StepWriter::kDamaged) FAIL("it is called damaged");
        found.insert(version);
      }
    }
  }
  CHECK(found == std::set{0, 1});
}

TEST_CASE("steps are taken away in order, with one sync, and each gets a last look") {
  SimulatedDisk disk;
  StepWriter writer(disk, "/run");
  const std::vector<std::string> paths = {"/run/3", "/run/absent", "/run/1", "/run/2"};
  for (const int step : {1, 2, 3}) REQUIRE(!writer.Save(Concat("/run/", step), step));
  std::vector<std::string> order;
  disk.before = [&](const SimulatedDisk::Operation& operation) {
    if (operation.name == "rename" || operation.name == "sync") order.push_back(operation.path);
    return true;
  };
  std::vector<std::string> seen(paths.size());
  const auto look = [&](size_t i, const std::string& hidden) {
    seen[i] = ReadTextFile(disk, JoinPath(hidden, kOrbaxStepFile), kKiB).value_or("lost");
    if (i == 0) throw Error(Code::kIo, "a file cannot be rescued");
  };
  CHECK(CodeOf([&] { disk.repository->RemoveSteps(paths, look); }) == Code::kIo);
  CHECK(order == std::vector<std::string>{"/run/3", "/run/1", "/run/2", "/run"});
  CHECK(seen == std::vector<std::string>{"3", "", "1", "2"});
  CHECK(disk.List("/run").size() == 2);  // The lock, and the step whose look has failed.
}

TEST_CASE("a replaced file is old or new after power loss, and its leftover does not pile up") {
  const std::string path = "/run/.tensorkeep-history";
  const auto replace = [&](SimulatedDisk& on, const std::string& text) {
    on.repository->ReplaceFile(path, AsBytes(text), true);
  };
  SimulatedDisk disk;
  CHECK(CodeOf([&] { replace(disk, "old"); }).has_value());
  CHECK(disk.List("/").empty());
  MakeDirectories(disk, "/run");
  replace(disk, "old");
  auto moments = CrashRig::Moments(disk, [&] { replace(disk, "newer"); });
  moments.push_back(disk.AfterKill());
  for (const auto& moment : moments) {
    CrashRig::ForEachPowerLoss(*moment, 2, [&](SimulatedDisk& after) {
      after.repository->Sweep("/run", false);
      const std::optional<std::string> text = ReadTextFile(after, path, kKiB);
      CHECK((text == "newer" || (text == "old" && moment != moments.back())));
      replace(after, "again");
      CHECK(after.List("/run").size() == 1);
    });
  }
}

TEST_CASE("late metrics are the step's own, and a run's own files outlast a sweep of a store") {
  SimulatedBucket bucket;
  SimulatedStore store(bucket);
  Repository& repository = *store.repository;
  StepWriter writer(repository, kReadRun);
  REQUIRE(!writer.Save(kReadStep, 1));
  const std::string text = "{}";
  for (const char* name : {"7/_LATE_METRICS.0123abcd", "7/mine", ".tensorkeep-history"})
    repository.ReplaceFile(JoinPath(kReadRun, name), AsBytes(text), true);
  CHECK(ListForeignFiles(repository, {kReadStep, {"item"}}) == std::vector<std::string>{"mine"});
  repository.RemoveSteps({&kReadStep, 1}, nullptr);
  repository.Sweep(kReadRun, false);
  CHECK(ReadTextFile(repository, kReadRun + "/.tensorkeep-history", kKiB) == text);
  CHECK(bucket.objects.size() == 2);
}

}  // namespace
}  // namespace tensorkeep
