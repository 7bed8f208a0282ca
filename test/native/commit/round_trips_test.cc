// What saves, restores and runs ask of a store: how many requests, and how many in a row.
#include <doctest/doctest.h>

#include "commit/store_index.h"
#include "commit/store_scratch.h"
#include "format/notices.h"
#include "rig.h"
#include "simulated_store.h"
#include "step_writer.h"

namespace tensorkeep {
namespace {

const std::string kCountedRun = "s3://bucket/run";

struct CountingRig : Rig {
  CountingRig() { bucket.page_size = 1000; }
  ~CountingRig() { engine.Configure({}); }  // Joins its threads while the store is still there.

  void Expect(Traffic most, const std::function<void()>& work) {
    const Traffic traffic = MeasureTraffic(store, most.round_trips, work);
    CHECK(traffic.requests <= most.requests);
    CHECK(traffic.round_trips <= most.round_trips);
    for (const auto& [url, object] : bucket.objects) CHECK(!StoreScratch::Of(url));
  }

  SimulatedBucket bucket;
  SimulatedStore store{bucket};
  Repository& repository = *store.repository;
};

TEST_CASE("a small save to a store, an overwrite and a restore take few round trips") {
  CountingRig rig;
  const State state(1, 2 * kKiB);
  std::string path = "s3://bucket/a";
  rig.Expect({20, 6}, [&] { REQUIRE(!rig.Save(rig.repository, state, path += "a")); });
  rig.Expect({33, 8}, [&] { REQUIRE(!rig.Save(rig.repository, state, path)); });
  rig.Expect({12, 4}, [&] { REQUIRE(rig.Restore(rig.repository, path, state) == state.arrays()); });
}

TEST_CASE("a small step on a store takes few round trips, whatever it inherits") {
  // The state has three chunks. With two changed, the third is fetched, and otherwise its file is
  // copied.
  for (const size_t changing : {0, 1, 2, 3}) {
    CAPTURE(changing);
    CountingRig rig;
    const auto run = std::make_shared<Run>(rig.repository, kCountedRun);
    State state(1, 64 * kKiB);
    size_t step = 0;
    const auto save = [&] {
      ++step;
      for (size_t chunk = 0; chunk < 3; ++chunk) {
        std::ranges::copy(Noise(7000, chunk < changing ? 3 * step + chunk : chunk),
                          &state.arrays()[0][chunk * 28 * kKiB + 2]);
      }
      REQUIRE(!rig.Finish(*rig.Start(rig.repository, state.StepRequest(run, step))));
    };
    save();
    for (int i = 0; i < 3; ++i) rig.Expect({40, 12}, save);
    CHECK(rig.Restore(rig.repository, Concat(kCountedRun, "/", step, "/default"), state) ==
          state.arrays());
  }
}

// A run of 100 steps that has been indexed.
struct IndexedRig : CountingRig {
  IndexedRig() {
    StepWriter writer(repository, kCountedRun);
    for (int step = 0; step < 100; ++step) {
      paths.push_back(Concat(kCountedRun, "/", step));
      REQUIRE(!writer.Save(paths.back(), 1 + step % 9));
    }
    writer.lock().Release();
    repository.IndexRun(kCountedRun, 100);
  }

  // Requires that the index changes nothing of what is found. Returns how many requests it took.
  size_t Read() {
    const size_t before = store.requests;
    const std::vector<StepFiles> steps = repository.ReadSteps(kCountedRun, paths);
    const size_t requests = store.requests - before;
    const auto facts = [](const StepFiles& step) {
      return std::tuple(step.kind, step.names, step.inner_names, step.is_sealed, step.step_text,
                        step.metrics_text, step.notes_text, step.late_metrics,
                        step.damage.has_value(), step.loss.has_value());
    };
    for (size_t i = 0; i < paths.size(); ++i) {
      CAPTURE(i);
      REQUIRE((facts(steps[i]) == facts(repository.ReadStep(paths[i]))));
    }
    return requests;
  }

  const std::string index = JoinPath(kCountedRun, kStepIndexFile);
  std::vector<std::string> paths;
};

TEST_CASE("the index of a run spares the requests for its steps, and hides no change to them") {
  IndexedRig rig;
  CHECK(rig.Read() == 2);
  auto& objects = rig.bucket.objects;
  objects.erase(JoinPath(rig.paths[1], kOrbaxStepFile));
  objects[JoinPath(rig.paths[2], kOrbaxStepFile)].bytes = "x";
  objects[JoinPath(rig.paths[3], LateMetricsName("{}"))] = {EncodeNotice("{}")};
  objects[StoreScratch{rig.paths[4], RandomId()}.gone()] = {};
  objects.erase(JoinPath(rig.paths[4], kSealFile));
  objects[JoinPath(rig.paths[5], kSealFile)] = {"0123", std::string(kVoidWriter)};
  rig.repository.RemoveSteps(std::span(rig.paths).subspan(6, 2), nullptr);
  REQUIRE(!StepWriter(rig.repository, kCountedRun).Save(rig.paths[7], 1));
  for (const auto& [name, text] : StepWriter::FilesOf(2))  // As Orbax leaves a step on a disk.
    objects[JoinPath(rig.paths[6], name)] = {text};
  const size_t stale = rig.Read();
  CHECK(stale < 80);
  rig.repository.IndexRun(kCountedRun, 100);
  CHECK(rig.Read() < stale);
}

TEST_CASE("a run whose index is missing or damaged is read whole, and its next writer mends that") {
  IndexedRig rig;
  const std::string sound = rig.bucket.objects[rig.index].bytes;
  for (const std::string& text : {std::string(), sound.substr(1), EncodeNotice("1:19:3:0/1"),
                                  EncodeNotice("1:110:3:0/13:1:a"), EncodeNotice("1:20:")}) {
    rig.bucket.objects[rig.index] = {text};
    if (text.empty()) rig.bucket.objects.erase(rig.index);
    CHECK(rig.Read() > 100);
    StepWriter(rig.repository, kCountedRun).lock().Release();
    CHECK(rig.bucket.objects[rig.index].bytes == sound);
  }
}

TEST_CASE("a run's writer keeps the index within 16 steps, and completes it as it closes") {
  CountingRig rig;
  const auto run = std::make_shared<Run>(rig.repository, kCountedRun);
  const State state(1, 2 * kKiB);
  std::vector<std::string> paths;
  for (size_t step = 0; step < 18; ++step) {
    const auto save = rig.Start(rig.repository, state.StepRequest(run, step));
    paths.push_back(Concat(kCountedRun, "/", step));
    REQUIRE(!rig.Finish(*rig.StartRetention({run, nullptr, paths.back()}, save)));
  }
  const auto read = [&] { REQUIRE(rig.repository.ReadSteps(kCountedRun, paths)[17].is_sealed); };
  rig.Expect({2 + 2 * 7, 5}, read);
  run->Unlock();
  rig.Expect({2, 2}, read);
}

TEST_CASE("the index does not list all of a run that holds many other objects") {
  IndexedRig rig;
  rig.paths.resize(8);
  for (int i = 0; i < 20'000; ++i) rig.bucket.objects[Concat(kCountedRun, "/logs/", i)] = {};
  const size_t before = rig.store.requests;
  CHECK(rig.repository.ReadSteps(kCountedRun, rig.paths)[7].step_text == "8");
  CHECK(rig.store.requests - before <= 6);
}

TEST_CASE("a step that is saved again at any request of an indexing is not indexed wrongly") {
  ForEachRequest([](size_t request) -> size_t {
    SimulatedBucket bucket;
    bucket.page_size = 7;
    SimulatedStore store(bucket);
    StepWriter writer(*store.repository, kCountedRun);
    std::vector<std::string> paths;
    for (size_t step = 0; step < kLeastIndexedSteps; ++step)
      REQUIRE(!writer.Save(paths.emplace_back(Concat(kCountedRun, "/", step)), 1));
    const auto replace = [&](int version) {
      store.repository->RemoveSteps({&paths[1], 1}, nullptr);
      CHECK(!writer.Save(paths[1], version));
    };
    SimulatedStore indexer(bucket);
    indexer.fate = [&](size_t number) {
      if (number == request) replace(2);
      return SimulatedStore::Fate::kServed;
    };
    indexer.repository->IndexRun(kCountedRun, 100);
    replace(1);  // The ETags are those of the first listing again.
    REQUIRE(store.repository->ReadSteps(kCountedRun, paths)[1].step_text == "1");
    return indexer.requests;
  });
}

}  // namespace
}  // namespace tensorkeep
