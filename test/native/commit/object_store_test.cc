#include <doctest/doctest.h>

#include <thread>

#include "base/random_id.h"
#include "codec/crc32c.h"
#include "commit/object_file.h"
#include "commit/store_upkeep.h"
#include "format/layout.h"
#include "format/step_reader.h"
#include "rig.h"
#include "simulated_store.h"
#include "step_writer.h"
#include "storage/files.h"
#include "system/thread.h"

namespace tensorkeep {
namespace {

using StoreFate = SimulatedStore::Fate;

const std::string kStoreRun = "s3://bucket/run";
const std::string kStorePath = kStoreRun + "/7";

// What a reader finds, if not the seed of a state.
constexpr int kNothing = 0;
constexpr int kBroken = -1;
constexpr int kOld = 1;
constexpr int kNew = 2;
constexpr int kRival = 3;

// A process with an engine of its own.
struct Process : Rig {
  Process() : Rig({.threads = 1, .memory_budget = 32 * kMiB}) {}

  std::optional<Error> SaveTo(SimulatedStore& store, int seed, bool overwrite = true) {
    const State state(seed, 2 * kKiB);
    return Finish(*Start(*store.repository, state.Request(kStorePath, overwrite)));
  }

  std::optional<Error> SaveTo(SimulatedBucket& bucket, int seed) {
    SimulatedStore store(bucket);
    return SaveTo(store, seed);
  }

  int Look(SimulatedStore& store, const std::string& path = kStorePath) {
    try {
      const std::vector<Data> arrays = Restore(*store.repository, path, State(1, 2 * kKiB));
      return arrays == State(arrays[0][0], 2 * kKiB).arrays() ? arrays[0][0] : kBroken;
    } catch (const Error& error) {
      return error.code() == Code::kNotFound ? kNothing : kBroken;
    }
  }

  int Look(SimulatedBucket& bucket, const std::string& path = kStorePath) {
    SimulatedStore store(bucket);
    return Look(store, path);
  }

  // As another program finds it: by the fixed names alone.
  int LookAtDownload(const SimulatedBucket& bucket) {
    SimulatedBucket plain;
    for (const auto& [url, object] : bucket.objects) {
      if (!StoreScratch::Of(url)) plain.objects[url] = {object.bytes};
    }
    return Look(plain);
  }

  SimulatedBucket NewBucket(int seed) {
    SimulatedBucket bucket;
    if (seed != kNothing) REQUIRE(!SaveTo(bucket, seed));
    return bucket;
  }

  // Requires that a sweep keeps what a reader finds, and leaves nothing but that.
  void CheckSweep(SimulatedBucket bucket) {
    const int found = Look(bucket);
    bucket.PassTime();
    SimulatedStore store(bucket);
    SweepPrefixes(store, kStoreRun, store.lease(), false);
    REQUIRE(LookAtDownload(bucket) == found);
    REQUIRE(bucket.objects.size() == (found == kNothing ? 0 : kFiles));
    REQUIRE(bucket.uploads.empty());
  }

  static constexpr size_t kFiles = 8;
};

TEST_CASE(
    "a save to a store that dies at any request leaves the old or the new, and blocks no retry") {
  Process process;
  for (const int before : {kNothing, kOld}) {
    ForEachRequest([&](size_t request) -> size_t {
      SimulatedBucket bucket = process.NewBucket(before);
      SimulatedStore store(bucket);
      store.fate = DieAt(request);
      const bool failed = process.SaveTo(store, kNew).has_value();
      const int found = process.Look(bucket);
      REQUIRE((found == kNew || (found == before && failed)));
      if (!failed) REQUIRE(process.LookAtDownload(bucket) == kNew);
      process.CheckSweep(bucket);

      SimulatedStore again(bucket);
      REQUIRE(!process.SaveTo(again, kRival, found != kNothing));
      REQUIRE(process.LookAtDownload(bucket) == kRival);
      bucket.PassTime();
      REQUIRE(!process.SaveTo(bucket, kOld));
      REQUIRE(bucket.objects.size() == Process::kFiles);
      return store.requests;
    });
  }
}

TEST_CASE("any one request to a store may be refused, go unanswered, or be repeated") {
  Process process;
  for (const int before : {kNothing, kOld}) {
    for (const StoreFate fate :
         {StoreFate::kRefused, StoreFate::kUnanswered, StoreFate::kRepeated}) {
      ForEachRequest([&](size_t request) -> size_t {
        SimulatedBucket bucket = process.NewBucket(before);
        SimulatedStore store(bucket);
        store.fate = [&](size_t number) { return number == request ? fate : StoreFate::kServed; };
        const std::optional<Error> error = process.SaveTo(store, kNew, before != kNothing);
        const bool committed =
            !error || std::string_view(error->what()).starts_with("the checkpoint is committed");
        REQUIRE(process.Look(bucket) == (committed ? kNew : before));
        if (fate == StoreFate::kRepeated)
          REQUIRE((!error && bucket.objects.size() == Process::kFiles));
        process.CheckSweep(bucket);
        return store.requests;
      });
    }
  }
}

TEST_CASE("a rival may save at any request of a save to a store") {
  Process process;
  Process rival;
  for (const int before : {kNothing, kOld}) {
    for (const StoreFate fate : {StoreFate::kServed, StoreFate::kRepeated}) {
      const bool overwrite = before != kNothing;
      ForEachRequest([&](size_t request) -> size_t {
        SimulatedBucket bucket = process.NewBucket(before);
        SimulatedStore store(bucket);
        SimulatedStore other(bucket);
        std::optional<Error> rival_error = Error(Code::kAlreadyExists, "it never began");
        store.before_repeat = [&] { rival_error = rival.SaveTo(other, kRival, overwrite); };
        store.fate = [&](size_t number) {
          if (number == request && fate == StoreFate::kServed) store.before_repeat();
          return number == request ? fate : StoreFate::kServed;
        };
        const std::optional<Error> error = process.SaveTo(store, kNew, overwrite);
        for (const auto& failure : {error, rival_error})
          REQUIRE((!failure || failure->code() == Code::kAlreadyExists));
        if (!overwrite) REQUIRE(error.has_value() != rival_error.has_value());
        if (overwrite && fate == StoreFate::kServed) REQUIRE(!error);
        const int found = process.LookAtDownload(bucket);
        REQUIRE(((found == kNew && !error) || (found == kRival && !rival_error)));
        REQUIRE(process.Look(bucket) == found);
        REQUIRE(bucket.objects.size() == Process::kFiles);
        return store.requests;
      });
    }
  }
}

TEST_CASE(
    "a save that wakes after a rival has restored the old ETags, and then dies, spoils nothing") {
  Process process;
  Process rival;
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket = process.NewBucket(kOld);
    SimulatedStore store(bucket);
    store.fate = [&](size_t number) {
      if (number == request) CHECK(!rival.SaveTo(bucket, kOld));
      return number <= request ? StoreFate::kServed : StoreFate::kRefused;
    };
    process.SaveTo(store, kNew);
    REQUIRE(process.Look(bucket) >= kOld);
    process.CheckSweep(bucket);
    return store.requests;
  });
}

TEST_CASE("a rival that dies in the midst of another save to a store spoils nothing") {
  Process process;
  Process rival;
  for (const int before : {kNothing, kOld}) {
    ForEachRequest([&](size_t request) -> size_t {
      size_t requests = 0;
      const auto attempt = [&](size_t death) -> size_t {
        SimulatedBucket bucket = process.NewBucket(before);
        SimulatedStore store(bucket);
        SimulatedStore other(bucket);
        other.fate = DieAt(death + request % 5);
        store.fate = [&](size_t number) {
          if (number == request) rival.SaveTo(other, kRival);
          return StoreFate::kServed;
        };
        REQUIRE(!process.SaveTo(store, kNew));
        REQUIRE(process.Look(bucket) >= kNew);
        process.CheckSweep(bucket);
        requests = store.requests;
        return std::max<size_t>(other.requests, 4);
      };
      ForEachRequest(attempt, 5);
      return requests;
    });
  }
}

TEST_CASE("a rival may overwrite a first save at any of its requests, and nothing else stays") {
  Process process;
  Process rival;
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket;
    SimulatedStore store(bucket);
    store.fate = [&](size_t number) {
      if (number == request) CHECK(!rival.SaveTo(bucket, kRival));
      return StoreFate::kServed;
    };
    REQUIRE(!process.SaveTo(store, kNew));
    REQUIRE(process.LookAtDownload(bucket) >= kNew);
    REQUIRE(bucket.objects.size() == Process::kFiles);
    return store.requests;
  });
}

TEST_CASE("a save that dies on a dead one's leftovers leaves one whole checkpoint or none") {
  Process process;
  for (const int before : {kNothing, kOld}) {
    // These are the deaths among the first save's files, and after the overwrite's marker.
    SimulatedBucket start = process.NewBucket(before);
    SimulatedStore first(start);
    first.fate = DieAt(before == kNothing ? 11 : 19);
    REQUIRE(process.SaveTo(first, kRival));
    const int left = process.Look(start);
    REQUIRE(left == (before == kNothing ? kNothing : kRival));
    ForEachRequest([&](size_t request) -> size_t {
      SimulatedBucket bucket = start;
      if (request % 2 == 0) bucket.PassTime();
      SimulatedStore store(bucket);
      store.fate = DieAt(request);
      const bool failed = process.SaveTo(store, kNew).has_value();
      const int found = process.Look(bucket);
      REQUIRE((found == kNew || (found == left && failed)));
      process.CheckSweep(bucket);
      return store.requests;
    });
  }
}

TEST_CASE("three saves to a store may interleave in any way, and one may die") {
  std::array<Process, 3> processes;
  const char* const rounds = std::getenv("TEST_OPERATIONS");
  for (int round = 0; round < (rounds == nullptr ? 60 : std::atoi(rounds)); ++round) {
    CAPTURE(round);
    const bool overwrite = round % 3 != 0;
    const bool one_dies = round % 4 == 0;
    SimulatedBucket bucket = processes[0].NewBucket(round % 3 == 2 ? kOld : kNothing);
    std::array<std::optional<Error>, 3> errors;
    SeveralAtOnce(3, [&](size_t i) {
      const Data dice = Noise(1000, 3 * round + i);
      SimulatedStore store(bucket);
      store.fate = [&](size_t number) {
        // Now and then a request takes as long as a whole save.
        const int die = dice[number % dice.size()];
        std::this_thread::sleep_for(
            std::chrono::microseconds(die < 12 || number == 0 ? 50 * dice[die] : die));
        const bool is_dead = one_dies && i == 0 && number > dice[999] % 40U;
        return is_dead ? StoreFate::kRefused : StoreFate::kServed;
      };
      // Two have equal contents, and so equal ETags.
      errors[i] = processes[i].SaveTo(store, i == 1 ? kNew : kOld, overwrite);
    });
    const auto saved = std::ranges::count_if(errors, [](const auto& error) { return !error; });
    REQUIRE((overwrite ? !errors[1] && !errors[2] : saved == 1 || (saved == 0 && one_dies)));
    REQUIRE(processes[0].Look(bucket) >= kOld);
    if (!one_dies) REQUIRE(processes[0].LookAtDownload(bucket) == processes[0].Look(bucket));
    processes[0].CheckSweep(bucket);
  }
}

TEST_CASE("a save that is taken for dead at any request fails or commits whole") {
  Process process;
  Process rival;
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket = process.NewBucket(kOld);
    SimulatedStore store(bucket);
    store.fate = [&](size_t number) {
      if (number != request) return StoreFate::kServed;
      bucket.PassTime();
      CHECK(!rival.SaveTo(bucket, kRival));
      return StoreFate::kServed;
    };
    const bool failed = process.SaveTo(store, kNew).has_value();
    const int found = process.Look(bucket);
    REQUIRE((found == kRival || (found == kNew && !failed)));
    return store.requests;
  });
}

TEST_CASE("a reader of a store never sees damage, whenever a save comes and however far it gets") {
  Process reader;
  Process writer;
  for (const int before : {kNothing, kOld}) {
    ForEachRequest(
        [&](size_t death) -> size_t {
          size_t requests = 0;
          ForEachRequest([&](size_t request) -> size_t {
            SimulatedBucket bucket = writer.NewBucket(before);
            SimulatedStore store(bucket);
            SimulatedStore other(bucket);
            other.fate = DieAt(death);
            store.fate = [&](size_t number) {
              if (number == request) writer.SaveTo(other, kNew);
              return StoreFate::kServed;
            };
            // Nothing is found also if the data goes while it is being read.
            REQUIRE(reader.Look(store) != kBroken);
            requests = std::max<size_t>(requests, other.requests);
            return store.requests;
          });
          return requests;
        },
        3);
  }
}

TEST_CASE("a step on a store is whole or absent, wherever its save or its removal dies") {
  Process process;
  const auto save = [&](SimulatedStore& store, const std::shared_ptr<Run>& run, int seed) {
    const State state(seed, 2 * kKiB);
    SaveRequest request = state.Request(kStorePath, false);
    request.items[0].name = "d";  // Like the directory of data files.
    request.run = run;
    request.step_documents = {{std::string(kOrbaxStepFile), Concat("{", seed, "}")}};
    return process.Finish(*process.Start(*store.repository, std::move(request)));
  };
  const auto look = [&](SimulatedBucket& bucket) {
    SimulatedStore store(bucket);
    const StepFiles step = store.repository->ReadStep(kStorePath);
    const int found = process.Look(bucket, kStorePath + "/d");
    REQUIRE(!step.damage);
    REQUIRE(step.step_text == (found == kNothing ? "" : Concat("{", found, "}")));
    REQUIRE(store.repository->HoldsStep(kStorePath) == !step.step_text.empty());
    return found;
  };
  SimulatedBucket elsewhere;
  SimulatedStore locker(elsewhere);
  const auto run = std::make_shared<Run>(*locker.repository, kStoreRun);
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket;
    SimulatedStore store(bucket);
    store.fate = DieAt(request);
    save(store, run, kOld);
    if (look(bucket) == kNothing) {
      // The next writer gets as far as its marker, or a little further.
      SimulatedStore again(bucket);
      again.fate = [&](size_t /*number*/) {
        const std::lock_guard lock(bucket.mutex);
        return bucket.objects.contains(JoinPath(kStorePath, kSealFile)) ? StoreFate::kRefused
                                                                        : StoreFate::kServed;
      };
      save(again, run, kNew);
      REQUIRE(look(bucket) == kNew);
    }
    return store.requests;
  });
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket;
    SimulatedStore store(bucket);
    REQUIRE(!save(store, run, kOld));
    SimulatedStore pruner(bucket);
    pruner.fate = DieAt(request);
    try {
      RemovePrefixes(pruner, {&kStorePath, 1});
    } catch (const Error&) {
      CHECK(pruner.requests > request);
    }
    const int found = look(bucket);
    SweepPrefixes(store, kStoreRun, store.lease(), false);
    REQUIRE(look(bucket) == found);
    REQUIRE(bucket.objects.empty() == (found == kNothing));
    return pruner.requests;
  });
}

TEST_CASE("a checkpoint without a marker that comes during a save is neither replaced nor hidden") {
  for (const bool is_step : {false, true}) {
    ForEachRequest([&](size_t refused) -> size_t {
      SimulatedBucket bucket;
      SimulatedStore store(bucket);
      const auto transaction = store.repository->NewTransaction(
          kStorePath, {.sole_writer = is_step, .fence = is_step ? [] {} : std::function<void()>()});
      transaction->Begin();
      transaction->MarkComplete();
      for (const char* name : {"_METADATA", "manifest.ocdbt", "d/0123456789abcdef"})
        bucket.objects[JoinPath(kStorePath, name)] = {"Orbax's"};
      const size_t before = store.requests;
      store.fate = [&](size_t number) {
        return number == before + refused ? StoreFate::kRefused : StoreFate::kServed;
      };
      CHECK_THROWS_AS(transaction->Commit(), Error);
      store.fate = nullptr;
      const size_t requests = store.requests - before;
      transaction->End();
      CHECK(bucket.objects.size() == 3);
      return requests;
    });
  }
}

TEST_CASE("what another program uploads outlasts a save that died at its prefix") {
  Process process;
  SimulatedBucket upload;
  SUBCASE("a checkpoint without a marker") {
    upload.objects = process.NewBucket(kRival).objects;
    upload.objects.erase(JoinPath(kStorePath, kSealFile));
  }
  SUBCASE("a model") { upload.objects[JoinPath(kStorePath, "model.safetensors")] = {"weights"}; }
  const Artifact anything{[](Source&, const std::string& path, const std::vector<std::string>&,
                             bool) { throw Taken(path, "is taken"); },
                          [](std::string_view) { return true; }};
  for (const bool is_step : {false, true}) {
    ForEachRequest([&](size_t request) -> size_t {
      SimulatedBucket bucket;
      SimulatedStore dying(bucket);
      dying.fate = DieAt(request);
      FirstFailure().Catch([&] {
        if (is_step) {
          StepWriter(*dying.repository, kStoreRun).Save(kStorePath, kOld);
        } else {
          process.SaveTo(dying, kOld);
        }
      });
      if (bucket.objects.contains(JoinPath(kStorePath, kSealFile))) return dying.requests;
      for (const auto& [url, object] : upload.objects) bucket.objects[url] = {object.bytes};

      SimulatedStore store(bucket);
      const auto is_seen = [&] { return !store.repository->Locate(kStorePath).path.empty(); };
      // Files that the save has placed hide the upload until the sweep.
      const auto is_placed = [](const auto& file) {
        return file.second.writer.ends_with(StoreScratch::kCopierSuffix);
      };
      CHECK(is_seen() != std::ranges::any_of(bucket.objects, is_placed));
      const auto next = store.repository->NewTransaction(
          kStorePath, {.sole_writer = is_step, .artifact = &anything});
      CHECK_THROWS_WITH(next->Begin(), doctest::Contains("is taken"));
      next->End();

      bucket.PassTime();
      SweepPrefixes(store, kStoreRun, store.lease(), false);
      CHECK(is_seen());
      std::erase_if(bucket.objects,
                    [](const auto& file) { return !file.first.starts_with(kStorePath); });
      CHECK(bucket.objects.size() == upload.objects.size());
      for (const auto& [url, object] : upload.objects)
        CHECK(bucket.objects[url].bytes == object.bytes);
      return dying.requests;
    });
  }
}

TEST_CASE("a checkpoint without a marker that is uploaded again outlasts a removal that died") {
  Process process;
  const SimulatedBucket whole = process.NewBucket(kOld);
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket;
    const auto upload = [&] {
      for (const auto& [url, object] : whole.objects) {
        if (NameOf(url) != kSealFile) bucket.objects[url] = {object.bytes, "", bucket.now};
      }
    };
    upload();
    const size_t files = bucket.objects.size();
    SimulatedStore dying(bucket);
    dying.fate = DieAt(request);
    FirstFailure().Catch([&] { RemovePrefixes(dying, std::array{kStorePath}); });
    bucket.PassTime();

    SimulatedBucket untouched = bucket;
    SimulatedStore sweeper(untouched);
    SweepPrefixes(sweeper, kStoreRun, sweeper.lease(), false);
    CHECK((untouched.objects.empty() || untouched.objects == bucket.objects));

    upload();
    SimulatedStore store(bucket);
    CHECK(store.repository->Locate(kStorePath).path == kStorePath);
    SweepPrefixes(store, kStoreRun, store.lease(), false);
    CHECK(bucket.objects.size() == files);
    return dying.requests;
  });
}

TEST_CASE("what is written after a removal has died outlasts the sweep and the next save") {
  Process process;
  ForEachRequest([&](size_t request) -> size_t {
    SimulatedBucket bucket = process.NewBucket(kOld);
    SimulatedStore dying(bucket);
    dying.fate = DieAt(request);
    FirstFailure().Catch([&] { RemovePrefixes(dying, std::array{kStorePath}); });
    if (bucket.objects.contains(JoinPath(kStorePath, kSealFile))) return dying.requests;
    bucket.PassTime();

    const auto remains = bucket.objects;
    SimulatedStore store(bucket);
    const State state(kNew, 2 * kKiB);
    REQUIRE(!process.Finish(
        *process.Start(*store.repository, state.Request(kStorePath + "/nested", false))));
    bucket.objects[kStorePath + "/notes.txt"] = {"mine", "", bucket.now};
    bucket.objects[kStorePath + "/export.safetensors"] = {"weights", RandomId(), bucket.now};
    bucket.objects[kStorePath + "/other/d/0123456789abcdef"] = {"Orbax's", "", bucket.now};
    std::vector<std::string> later;
    for (const auto& [url, object] : bucket.objects) {
      if (url.starts_with(kStorePath) && !remains.contains(url)) later.push_back(url);
    }

    SimulatedBucket unswept = bucket;
    SimulatedStore saver(unswept);
    const auto step =
        saver.repository->NewTransaction(kStorePath, {.sole_writer = true, .fence = [] {}});
    const std::optional<Code> code = CodeOf([&] {
      step->Begin();
      step->MarkComplete();
      step->Commit();
    });
    step->End();
    // Once the removal's flag is gone, the files are in the step's way.
    const auto is_flag = [](const auto& file) { return file.first.ends_with(".gone"); };
    CHECK(code.has_value() != std::ranges::any_of(remains, is_flag));
    for (const std::string& url : later) CHECK(unswept.objects.contains(url));

    SweepPrefixes(store, kStoreRun, store.lease(), false);
    for (const std::string& url : later) CHECK(bucket.objects.contains(url));
    CHECK(bucket.objects.size() == later.size());
    return dying.requests;
  });
}

TEST_CASE("a sweep after a dead save spares a checkpoint that lies within its prefix") {
  Process process;
  for (size_t request = 0;; ++request) {
    SimulatedBucket bucket;
    SimulatedStore dying(bucket);
    dying.fate = DieAt(request);
    process.SaveTo(dying, kOld);
    SimulatedStore store(bucket);
    const State state(kNew, 2 * kKiB);
    REQUIRE(!process.Finish(
        *process.Start(*store.repository, state.Request(kStorePath + "/eval", false))));
    const int before = process.Look(bucket, kStorePath + "/eval");
    bucket.PassTime();
    SweepPrefixes(store, kStoreRun, store.lease(), false);
    REQUIRE(before != kBroken);
    REQUIRE(process.Look(bucket, kStorePath + "/eval") == kNew);
    if (dying.requests <= request) break;
  }
}

TEST_CASE("files of a save that are too large for its draft, or are read back, are committed too") {
  for (const bool overwrites : {false, true}) {
    SimulatedBucket bucket = Process().NewBucket(overwrites ? kOld : kNothing);
    SimulatedStore store(bucket);
    Repository& repository = *store.repository;
    const auto transaction = repository.NewTransaction(kStorePath, {.overwrite = true});
    transaction->Begin();
    const auto within = [&](const std::string& name) {
      return JoinPath(transaction->directory(), name);
    };
    const std::map<std::string, size_t> sizes = {
        {"_CHECKSUMS", 3 * kMiB}, {"_METADATA", 3 * kMiB},       {"_TENSORKEEP", 6 * kMiB},
        {"_sharding", 10},        {"d/0123456789abcdef.0", 100}, {"d/0123456789abcdef.1", kMiB}};
    for (const auto& [name, size] : sizes)
      WriteDurably(repository.sink(), within(name), Noise(size, size));
    CHECK(repository.Stat(within("_sharding")).size == 10);
    WriteDurably(repository.sink(), within("removed"), Data(1));
    repository.sink().Remove(within("removed"), FileInfo::Kind::kOther);
    transaction->MarkComplete();
    transaction->Commit();
    transaction->End();
    CHECK(bucket.objects.size() == sizes.size() + 1);
    for (const auto& [name, size] : sizes)
      CHECK((bucket.objects[JoinPath(kStorePath, name)].bytes == AsText(Noise(size, size))));
  }
}

TEST_CASE("files that other processes add to a save go with it, however late they come") {
  SimulatedBucket bucket;
  SimulatedStore primary(bucket);
  SimulatedStore other(bucket);
  const auto transaction = primary.repository->NewTransaction(kStorePath, {});
  transaction->Begin();
  const auto start = [&](size_t size) {
    auto file = other.repository->sink().Create(
        Concat(transaction->directory(), "/d/", RandomId(), ".0"), Caching::kDirect);
    WriteAll(*file, 0, Data(size));
    return file;
  };
  start(6 * kMiB)->SyncAndClose();
  std::unique_ptr<File> uploading = start(6 * kMiB);
  std::unique_ptr<File> small = start(100);
  transaction->End();
  CHECK((bucket.objects.empty() && bucket.uploads.empty()));
  CHECK_THROWS_AS(uploading->SyncAndClose(), Error);
  CHECK_THROWS_AS(small->SyncAndClose(), Error);
  CHECK_THROWS_AS(start(6 * kMiB)->SyncAndClose(), Error);
  uploading.reset();
  small.reset();
  CHECK((bucket.objects.empty() && bucket.uploads.empty()));
}

}  // namespace
TEST_CASE("the parts of an object have one size, at which 10,000 hold all that it may become") {
  class PartSizes : public SimulatedStore {
   public:
    using SimulatedStore::SimulatedStore;
    std::string UploadPart(const std::string& url, const std::string& upload, size_t part,
                           uint64_t offset, Bytes bytes, uint32_t /*crc32c*/) override {
      sizes.push_back(bytes.size());
      return SimulatedStore::UploadPart(url, upload, part, offset, bytes.first(1),
                                        Crc32c(bytes.first(1)));
    }
    std::vector<size_t> sizes;
  };
  for (const auto& [most, part] : {std::pair(kGiB, 5 * kMiB), {60'000 * kMiB + 1, 7 * kMiB}}) {
    SimulatedBucket bucket;
    PartSizes store(bucket);
    const std::unique_ptr<File> file = CreateObject(store, kStorePath);
    file->ExpectAtMost(most);
    WriteAll(*file, 0, Data(2 * part + 3));
    file->SyncAndClose();
    CHECK(store.sizes == std::vector<size_t>{part, part, 3});
  }
}

}  // namespace tensorkeep
