#include "run/retention_job.h"

namespace tensorkeep {
namespace {

// Half of the least number of I/O threads.
constexpr size_t kFilesAtOnce = 2;

}  // namespace

MirrorJob::MirrorJob(MirrorRequest request)
    : request_(std::move(request)), copy_(request_.tiers, request_.step) {}

std::optional<Task> MirrorJob::Next(Lane lane, Resources& resources) {
  if (lane != Lane::kIo) return std::nullopt;
  if (failed() && phase_ < Phase::kEnd) phase_ = Phase::kEnd;
  switch (phase_) {
    case Phase::kWait:
      if (MustWait(resources)) break;
      if (request_.after && !request_.after->result().committed) {
        phase_ = Phase::kDone;
        return Task{.run = [] {}};
      }
      phase_ = Phase::kCopy;
      return Task{.run = [this] { files_ = copy_.Begin(); }, .finish = [this] { begun_ = true; }};
    case Phase::kCopy:
      if (!begun_ || running() >= (files_.empty() ? 1 : kFilesAtOnce)) break;
      if (!files_.empty()) return CopyTask(resources);
      phase_ = Phase::kEnd;
      return Task{.run = [this] {
        copy_.Commit();
        mirrored_ = true;
      }};
    case Phase::kEnd:
      if (running() > 0) break;
      phase_ = Phase::kDone;
      return Task{.run = [this] { End(); }};
    case Phase::kDone:
      break;
  }
  return std::nullopt;
}

bool MirrorJob::MustWait(const Resources& resources) const {
  for (const std::shared_ptr<Job>& job : resources.jobs) {
    if (job.get() == this) break;
    const auto* const earlier = dynamic_cast<const MirrorJob*>(job.get());
    if (job == request_.after) return true;
    if (earlier != nullptr && earlier->request_.tiers.mirror == request_.tiers.mirror) return true;
  }
  return false;
}

Task MirrorJob::CopyTask(Resources& resources) {
  const size_t wanted = request_.tiers.mirror->storage().write_buffer_bytes();
  const auto buffer = std::make_shared<MutableBytes>();
  // Not from the transfer memory, without which saves cannot go on.
  if (wanted > 0) *buffer = resources.staging.TryTake(wanted).value_or(MutableBytes());
  const std::string name = std::move(files_.back());
  files_.pop_back();
  return {.run = [this, name, buffer] { copy_.Copy(name, *buffer); },
          .finish = [&resources, buffer] { resources.staging.Give(*buffer); }};
}

void MirrorJob::End() {
  copy_.End();
  if (!mirrored_) return;
  try {
    aftercare_ = TakeCare(request_.tiers, request_.aftercare);
  } catch (const Error& error) {
    aftercare_error_ = error;
  }
}

}  // namespace tensorkeep
