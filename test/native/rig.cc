#include "rig.h"

#include "format/layout.h"
#include "restore/read_job.h"
#include "storage/files.h"

namespace tensorkeep {

State::State(uint64_t seed, size_t large_size) {
  for (const size_t size : {large_size, size_t{100}, size_t{0}}) {
    Data array(size);
    const Data noise = Noise(4096, seed);
    for (size_t i = 0; i * 499 < size; ++i) array[i * 499] = noise[i % noise.size()];
    if (size > 0) array[0] = static_cast<uint8_t>(seed);
    arrays_.push_back(std::move(array));
    const size_t chunk = std::clamp<size_t>(size / 2 - size / 16, 1, kMaxChunkBytes);
    types_.push_back(
        {{{size}, {chunk}, 1}, ChunkCodec::Own(size > 1000 ? 1 : 0), Concat(types_.size())});
  }
}

SaveRequest State::Request(const std::string& path, bool overwrite, std::vector<size_t> ranks,
                           size_t rank) const {
  ItemRequest item{
      .plan = std::make_shared<SavePlan>(
          SavePlan::Spec{.names = {"a", "b", "c"},
                         .type_of = {0, 1, 2},
                         .types = types_,
                         .ranks = std::move(ranks),
                         .rank = rank,
                         .documents = {{std::string(kOrbaxTreeFile), "{}"}},
                         .threads = 2}),
      .documents = {{std::string(kTreeFile), Concat("{", arrays_[0][0], "}")},
                    {std::string(kOrbaxStepFile), std::string(19, '0'), 0}},
  };
  for (const Data& array : arrays_) item.sources.host.push_back(array.data());
  SaveRequest request{.path = path, .overwrite = overwrite, .min_bytes_per_file = 128 * kKiB};
  request.items.push_back(std::move(item));
  return request;
}

SaveRequest State::StepRequest(const std::shared_ptr<Run>& run, size_t step) const {
  SaveRequest request = Request(Concat(run->directory(), "/", step), false);
  request.items[0].name = "default";
  request.run = run;
  request.incremental = true;
  request.step_documents = {{"_CHECKPOINT_METADATA", "{}"}, {"metrics/metrics", "{}"}};
  return request;
}

std::shared_ptr<SaveJob> Rig::Start(Repository& repository, SaveRequest request) {
  auto job = std::make_shared<SaveJob>(repository, std::move(request), engine.settings());
  engine.Submit(job);
  return job;
}

std::optional<Error> Rig::Finish(Job& job) {
  engine.WaitUntilDone(job);
  return engine.Status(job).error;
}

std::optional<Error> Rig::Save(Repository& repository, const State& state,
                               const std::string& path) {
  return Finish(*Start(repository, state.Request(path)));
}

std::shared_ptr<RetentionJob> Rig::StartRetention(RetentionRequest request,
                                                  std::shared_ptr<Job> after) {
  auto job = std::make_shared<RetentionJob>(std::move(request));
  if (after) job->order.after = {std::move(after)};
  engine.Submit(job);
  return job;
}

std::vector<Data> Rig::Restore(Repository& repository, const std::string& path, const State& like) {
  const auto checkpoint = std::make_shared<OpenCheckpoint>(ReadCheckpoint(repository, path));
  if (checkpoint->kind != OpenCheckpoint::Kind::kOwn) throw Error(Code::kNotFound, "not ours");
  if (!checkpoint->damage.empty()) throw checkpoint->damage[0].error;
  checkpoint->index.SetTypes(like.types());
  ReadRequest request{.checkpoint = checkpoint};
  std::vector<Data> arrays;
  for (const Data& array : like.arrays()) arrays.emplace_back(array.size());
  for (uint32_t i = 0; i < arrays.size(); ++i) request.targets.push_back({i, arrays[i].data()});
  const auto job = std::make_shared<ReadJob>(std::move(request));
  engine.Submit(job);
  if (const std::optional<Error> error = Finish(*job)) throw *error;
  if (!job->damage().empty()) throw job->damage()[0].error;
  if (checkpoint->tree != Concat("{", arrays[0][0], "}"))
    throw std::logic_error("a mixed checkpoint");
  return arrays;
}

std::vector<std::string> Leftovers(Repository& repository, const std::string& path) {
  std::vector<std::string> names = repository.List(ParentOf(path));
  std::erase(names, NameOf(path));
  return names;
}

}  // namespace tensorkeep
