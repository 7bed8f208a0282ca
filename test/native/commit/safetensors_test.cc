#include <doctest/doctest.h>

#include "commit/safetensors_output.h"
#include "crash_rig.h"
#include "simulated_store.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// An export whose files all hold one letter after the header.
struct Export {
  static std::string Contents(char letter, size_t size) {
    return std::string("\2\0\0\0\0\0\0\0{}", 10) + std::string(size, letter);
  }

  std::vector<std::string> Names() const {
    if (!is_sharded) return {""};
    return {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"};
  }

  void Write(Repository& repository, char letter, bool overwrite = true) const {
    SafetensorsOutput output(repository, path, {overwrite, is_sharded, P_tmpdir, Names()});
    const std::string contents = Contents(letter, size);
    for (const std::string& name : Names()) {
      // The end first, as the engine's threads may.
      const std::shared_ptr<File> file = output.AddFile(name, AsBytes(contents).first(10), size);
      WriteAll(*file, 20, AsBytes(contents).subspan(20));
      WriteAll(*file, 10, AsBytes(contents).subspan(10, 10));
    }
    output.Commit();
  }

  // The letter that a reader finds, '-' for nothing, or '?' for anything but a whole export.
  char Look(Repository& repository) const {
    const Source::Location found = repository.Locate(path);
    std::set<std::optional<std::string>> texts;
    for (const std::string& name : Names())
      texts.insert(
          found.info.exists()
              ? ReadTextFile(repository, is_sharded ? JoinPath(found.path, name) : found.path, kGiB)
              : std::nullopt);
    if (texts.size() > 1) return '?';
    const std::optional<std::string>& text = *texts.begin();
    if (!text) return '-';
    return !text->empty() && *text == Contents(text->back(), size) ? text->back() : '?';
  }

  std::string path;
  bool is_sharded;
  size_t size = 100;
};

size_t ExportViolations(const Export& model, Scenario scenario, SyncFilter& syncs) {
  SimulatedDisk start;
  start.can_exchange = scenario != Scenario::kOverwriteWithoutExchange;
  start.is_windows = scenario == Scenario::kOverwriteOnWindows;
  const char before = scenario == Scenario::kFirstSave ? '-' : 'a';
  if (before == 'a') model.Write(start, 'a');
  const auto disk = start.AfterPowerLoss([](size_t) { return SimulatedDisk::Fate::kKept; });
  disk->before = std::ref(syncs);
  auto moments = CrashRig::Moments(*disk, [&] { model.Write(*disk, 'b', before == 'a'); });
  moments.push_back(disk->AfterKill());
  size_t violations = 0;
  for (const auto& moment : moments) {
    CrashRig::ForEachPowerLoss(*moment, 4, [&](SimulatedDisk& after) {
      const char found = model.Look(after);
      if (found != 'b' && (found != before || moment == moments.back())) {
        ++violations;
        return;
      }
      model.Write(after, 'c');
      violations += model.Look(after) != 'c' || !Leftovers(after, model.path).empty();
    });
  }
  return violations;
}

TEST_CASE(
    "power loss during an export leaves the old or the new safetensors, thanks to every sync") {
  for (const bool is_sharded : {false, true}) {
    for (const Scenario scenario : kScenarios) {
      CAPTURE(is_sharded);
      CAPTURE(scenario);
      SyncFilter all;
      CHECK(ExportViolations({kTarget, is_sharded}, scenario, all) == 0);
      CHECK(all.seen.size() >= 2);
      for (const std::string& sync : all.seen) {
        SyncFilter without(sync);
        CHECK_MESSAGE(ExportViolations({kTarget, is_sharded}, scenario, without) > 0, sync);
      }
    }
  }
}

TEST_CASE(
    "an export to a store that dies at any request leaves the old or the new, and a sweep the "
    "rest") {
  // The large file goes up in parts, and is copied within the store.
  for (const Export& model : {Export{"s3://bucket/m", false}, Export{"s3://bucket/m", true},
                              Export{"s3://bucket/m", false, 17 * kMiB}}) {
    for (const char before : {'-', 'a'}) {
      SimulatedBucket start;
      if (SimulatedStore store(start); before == 'a') model.Write(*store.repository, 'a');
      for (size_t request = 0, made = 0; request <= made; ++request) {
        CAPTURE(request);
        SimulatedBucket bucket = start;
        SimulatedStore dying(bucket);
        dying.fate = [&](size_t number) {
          return number < request ? SimulatedStore::Fate::kServed : SimulatedStore::Fate::kRefused;
        };
        const bool failed =
            CodeOf([&] { model.Write(*dying.repository, 'b', before == 'a'); }).has_value();
        made = dying.requests;

        SimulatedStore store(bucket);
        const char found = model.Look(*store.repository);
        REQUIRE((found == 'b' || (found == before && failed)));
        bucket.PassTime();
        store.repository->Sweep("s3://bucket", false);
        REQUIRE(model.Look(*store.repository) == found);
        // Shards have a marker beside them.
        REQUIRE(bucket.objects.size() == (found == '-' ? 0 : model.is_sharded ? 3 : 1));
        REQUIRE(bucket.uploads.empty());
        if (request == made) CHECK((!failed && made > 5));
      }
    }
  }
}

}  // namespace
}  // namespace tensorkeep
