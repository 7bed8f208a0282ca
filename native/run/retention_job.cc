#include "run/retention_job.h"

#include <algorithm>
#include <set>

#include "format/layout.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// Without the seal, which a copy on a store gains as its marker, and without late metrics.
std::set<std::string> NamesIn(const StepFiles& step) {
  std::set<std::string> names(step.names.begin(), step.names.end());
  std::erase_if(names, [](const std::string& name) {
    return name == kSealFile || name.starts_with(kLateMetricsPrefix);
  });
  return names;
}

}  // namespace

RetentionJob::RetentionJob(RetentionRequest request)
    : run_(std::move(request.run)),
      mirror_(std::move(request.mirror)),
      step_(std::move(request.step)),
      pruning_(std::make_shared<Pruning>(
          Pruning{std::move(request.expired), std::move(request.needed),
                  std::move(request.late_metrics), std::move(request.rankings)})) {
  order.storage = StorageNameOf((mirror_ ? mirror_ : run_)->directory());
  if (!mirror_) return;
  order.bytes = UINT64_MAX;  // Not known before the step is listed, and perhaps very many.
  // Pruning counts on the copies of earlier steps.
  order.series = {Concat("mirror ", mirror_->directory())};
  if (!step_.empty() && !pruning_->expired.empty()) run_->SetPendingPruning(step_, pruning_);
}

std::optional<Task> RetentionJob::Next(Lane lane) {
  // Few, so that the copy leaves the disk and the cores to the saves; but one connection is slow.
  const size_t files_at_once = std::max<size_t>(2, MinParallelCalls(*order.storage) / 2);
  if (lane != Lane::kIo || phase_ == Phase::kDone) return std::nullopt;
  const bool gives_up = failed() || predecessor_failed();
  if (!gives_up && !uncopied_.empty() && running() < files_at_once) return CopyTask();
  if (running() > 0) return std::nullopt;
  if (gives_up || !mirror_ || step_.empty() || phase_ == Phase::kEnd) {
    phase_ = Phase::kDone;
    return Task{.run = [this, gives_up] { End(gives_up); }};
  }
  if (phase_ == Phase::kCopy) {
    phase_ = Phase::kEnd;
    return Task{.run = [this] { CommitCopy(); }};
  }
  phase_ = Phase::kCopy;
  const auto names = std::make_shared<std::vector<std::string>>();
  return Task{.run = [this, names] { *names = BeginCopy(); },
              .finish = [this, names]() REQUIRES(engine_lock) { uncopied_.swap(*names); }};
}

Task RetentionJob::CopyTask() {
  const size_t wanted = mirror_->repository().sink().write_buffer_bytes(0);
  // Not from the transfer memory, without which saves cannot go on.
  const MutableBytes buffer =
      wanted > 0 ? staging().TryTake(wanted).value_or(MutableBytes()) : MutableBytes();
  const std::string name = std::move(uncopied_.back());
  uncopied_.pop_back();
  const auto damage = std::make_shared<std::optional<Error>>();
  return {.run = [this, name, buffer, damage] { *damage = CopyFile(name, buffer); },
          .finish =
              [this, room = buffer, damage]() REQUIRES(engine_lock) mutable {
                staging().Give(room);
                if (*damage) result_.damage.push_back(**damage);
              }};
}

std::string RetentionJob::InMirror(const std::string& step) const {
  return JoinPath(mirror_->directory(), NameOf(step));
}

std::shared_ptr<const Pruning> RetentionJob::CurrentPruning() const {
  const std::shared_ptr<const Pruning> newest = run_->NewestPruning();
  return newest ? newest : pruning_;
}

// Gives the names of the files to copy: none if the step is skipped, or an earlier try has
// succeeded after all.
std::vector<std::string> RetentionJob::BeginCopy() {
  mirror_->ConfirmLock();
  const std::vector<StepOutline> removable = RemovableSteps(*CurrentPruning());
  result_.skipped = std::ranges::find(removable, step_, &StepOutline::path) != removable.end();
  if (result_.skipped) return {};
  const StepFiles step = run_->repository().ReadStep(step_);
  if (step.kind == StepFiles::Kind::kAbsent) {
    if (run_->KnowsStep(step_)) throw Error(Code::kNotFound, Concat(step_, " is gone"));
    // An earlier job has pruned it, by a pruning that is no longer the newest.
    result_.skipped = true;
    return {};
  }
  Repository& mirror = mirror_->repository();
  // A step's metadata has the times of its save to the nanosecond, so equal texts mean the same
  // save.
  const StepFiles copy =
      mirror.HoldsStep(InMirror(step_)) ? mirror.ReadStep(InMirror(step_)) : StepFiles();
  const bool is_whole = copy.kind == step.kind && NamesIn(copy) == NamesIn(step) &&
                        copy.size == step.size && !copy.damage && !copy.loss;
  if (is_whole && copy.step_text == step.step_text) return {};
  copy_.emplace(StepCopy::Place{run_->repository(), step_},
                StepCopy::Place{mirror, InMirror(step_), FenceOf(mirror_.get())});
  copy_->ExpectChecksums(step);
  if (!is_whole && copy.kind != StepFiles::Kind::kAbsent) mirror_->SetAside(InMirror(step_));
  earlier_copy_ = mirror_->NewestInBank(run_->BankOf(step_), step_);
  // First, or a mirror that has filled up with old steps would have no room for those that free it.
  for (const StepOutline& old : removable) {
    if (InMirror(old.path) != earlier_copy_) RemoveFrom(*mirror_, old);
  }
  return copy_->Begin();
}

// Returns the damage that it has got round.
std::optional<Error> RetentionJob::CopyFile(const std::string& name, MutableBytes buffer) const {
  try {
    if (earlier_copy_.empty() || !copy_->InheritFile(earlier_copy_, name))
      copy_->CopyFile(name, buffer);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != Code::kCorrupt) throw;
    run_->MarkCorrupt(JoinPath(kDataDirectory, NameOf(name)));
    if (!CopyFromEarlierCopy(name, buffer)) throw;
    return error;
  }
}

// A data file that steps have in common may have reached the mirror before it was damaged.
bool RetentionJob::CopyFromEarlierCopy(const std::string& name, MutableBytes buffer) const {
  if (!copy_->HasChecksums(name)) return false;
  Repository& mirror = mirror_->repository();
  for (const std::string& step : mirror.List(mirror_->directory())) {
    if (step.starts_with('.') || step == NameOf(step_)) continue;
    const std::string path = JoinPath(JoinPath(mirror_->directory(), step), name);
    if (!mirror.Open(path, Caching::kCached)) continue;
    try {
      copy_->CopyFileFrom(mirror, path, name, buffer);
      return true;
    } catch (const Error& error) {
      if (error.code() != Code::kCorrupt) throw;
    }
  }
  return false;
}

void RetentionJob::CommitCopy() {
  if (copy_) copy_->Commit();
  result_.mirrored = !result_.skipped;
  if (result_.mirrored) mirror_->AddStep({InMirror(step_), run_->BankOf(step_)}, std::nullopt);
}

void RetentionJob::End(bool gives_up) {
  if (copy_) copy_->End();
  try {
    if (!gives_up && !result_.skipped) Prune();
  } catch (const Error& error) {
    result_.prune_error = error;
  }
  if (!step_.empty()) run_->SetPendingPruning(step_, nullptr);
  run_->PublishChanges();
  if (mirror_) mirror_->PublishChanges();
  if (!gives_up) run_->UpdateIndex();
  if (!gives_up && mirror_) mirror_->UpdateIndex();
}

// An evaluator may have written to either place, so each is given the metrics of the other.
bool RetentionJob::HasNewMetrics(const std::string& step, const Pruning& pruning) {
  const auto known = pruning.late_metrics.find(step);
  if (known == pruning.late_metrics.end()) return false;
  const auto read = [](Run& run, const std::string& path) {
    return ReadLateMetrics(run.repository(), path, run.repository().List(path));
  };
  const LateMetrics here = read(*run_, step);
  const LateMetrics there = mirror_ ? read(*mirror_, InMirror(step)) : LateMetrics();
  LateMetrics all = here;
  for (const auto& [name, text] : there) {
    if (all[name].empty()) all[name] = text;
  }
  const auto complete = [&](Run& run, const std::string& path, const LateMetrics& present) {
    if (present.size() == all.size() || !run.HoldsStep(path)) return;
    for (const auto& [name, text] : all) {
      if (!present.contains(name) && !text.empty())
        run.repository().ReplaceFile(JoinPath(path, name), AsBytes(EncodeNotice(text)), true);
    }
  };
  complete(*run_, step, here);
  if (mirror_) complete(*mirror_, InMirror(step), there);
  if (all.size() <= known->second) return false;
  result_.late_metrics[step] = std::move(all);
  return true;
}

// Newest first.
std::vector<StepOutline> RetentionJob::RemovableSteps(const Pruning& pruning) {
  size_t uncopied = 0;
  result_.missing.clear();
  for (const std::string& step : pruning.needed) {
    if (mirror_ && mirror_->HoldsStep(InMirror(step))) continue;
    if (!run_->HoldsStep(step)) result_.missing.push_back(step);
    if (mirror_) ++uncopied;
  }
  std::vector<StepOutline> removable;
  if (!result_.missing.empty()) return removable;
  std::set<std::string> stand_ins;
  const auto is_copied = [&](const std::string& step) {
    return mirror_->HoldsStep(InMirror(step));
  };
  for (size_t i = 0; uncopied > 0 && i < pruning.rankings.size(); ++i) {
    const Ranking& ranking = pruning.rankings[i];
    auto wanted = std::ranges::count_if(ranking.best, std::not_fn(is_copied));
    for (auto step = ranking.runners_up.begin(); wanted > 0 && step != ranking.runners_up.end();
         ++step) {
      if (!is_copied(*step)) continue;
      stand_ins.insert(*step);
      --wanted;
    }
  }
  for (auto step = pruning.expired.rbegin(); step != pruning.expired.rend(); ++step) {
    if (run_->IsLastFinite(step->path) || HasNewMetrics(step->path, pruning)) continue;
    if (uncopied > 0 && mirror_->HoldsStep(InMirror(step->path))) {
      --uncopied;
    } else if (!stand_ins.contains(step->path)) {
      removable.push_back(*step);
    }
  }
  return removable;
}

// `run` is the run or its mirror.
void RetentionJob::RemoveFrom(Run& run, StepOutline step) {
  step.path = JoinPath(run.directory(), NameOf(step.path));
  if (run.HoldsStep(step.path))
    std::ranges::move(run.Remove({&step, 1}), std::back_inserter(result_.set_aside));
}

void RetentionJob::Prune() {
  const std::shared_ptr<const Pruning> pruning = CurrentPruning();
  for (const auto& [step, count] : pruning_->late_metrics) {
    if (std::ranges::find(pruning->expired, step, &StepOutline::path) == pruning->expired.end())
      HasNewMetrics(step, *pruning_);
  }
  std::vector<StepOutline> removable = RemovableSteps(*pruning);
  if (!result_.damage.empty()) return;
  std::ranges::reverse(removable);
  for (const StepOutline& step : removable) {
    // In this order, or a crash in between would have the step copied again.
    try {
      RemoveFrom(*run_, step);
      if (mirror_) RemoveFrom(*mirror_, step);
    } catch (const Error& error) {
      if (!IsHeldOpen(error)) throw;
      continue;  // On Windows, a step that is being read stays whole until a later pruning.
    }
    result_.removed.push_back(step.path);
  }
}

}  // namespace tensorkeep
