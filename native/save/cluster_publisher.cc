#include "save/publisher.h"

#include "codec/crc32c.h"
#include "format/layout.h"
#include "scheduler/job.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

std::string DigestOf(const std::string& facts) {
  return Concat(Hex(Crc32c(AsBytes(facts))), "-", facts.size());
}

// Where a process that disagrees with the primary leaves its side of that.
std::string FactsPath(const std::string& directory, size_t rank) {
  return JoinPath(directory, Concat("rank-", rank, ".facts"));
}

std::vector<std::string> TextsOf(const Error& error) {
  return {std::string(NameOf(error.code())), error.what()};
}

using Hear = std::function<std::optional<Error>(ServiceOutcome)>;

Publisher::Stage Ask(const ClusterRequest& cluster, std::string verb,
                     std::function<std::vector<std::string>()> texts, Hear hear) {
  const auto request = [number = static_cast<double>(cluster.number), verb = std::move(verb),
                        texts = std::move(texts)] {
    return ServiceRequest{verb, texts ? texts() : std::vector<std::string>(), {number}};
  };
  return {ServiceTask(*cluster.coordinator, request, std::move(hear))};
}

// Keeps the reply.
Hear Into(std::vector<std::string>& texts) {
  return [&texts](ServiceOutcome outcome) {
    texts = std::move(outcome.reply.texts);
    return outcome.error;
  };
}

class Primary : public LocalPublisher {
 public:
  Primary(const Save& save, const ClusterRequest& cluster)
      : LocalPublisher(save), cluster_(cluster) {}

  Stages Open() override {
    Stages stages = LocalPublisher::Open();
    const auto invitation = [this] {
      return std::vector{transaction_->directory(), DigestOf(cluster_.facts), source_.path,
                         Concat(source_.bank)};
    };
    // Before it reads back what it may inherit, since the others have their own to read.
    stages.insert(stages.begin() + 1, Ask(cluster_, "invite", invitation, Into(reply_)));
    return stages;
  }

  Stages Close() override {
    Stages stages = LocalPublisher::Close();
    stages.push_front(Do([this] { Merge(); }));
    stages.push_front(Ask(cluster_, "gather", nullptr, Into(reply_)));
    return stages;
  }

  // The others hear first, so that they do not take the loss of the directory for the cause.
  Stages End(const std::optional<Error>& failure) override {
    Stages stages = LocalPublisher::End(failure);
    const auto outcome = [this, failure] {
      return failure ? TextsOf(*failure)
                     : std::vector{Concat(save_.result.stored_bytes), save_.result.step_notes,
                                   cluster_.announcement};
    };
    // What is committed stays so, even if they cannot be told.
    stages.push_front(Ask(cluster_, failure ? "failed" : "committed", outcome,
                          [](const ServiceOutcome&) { return std::nullopt; }));
    return stages;
  }

 private:
  void Merge() {
    // The reply names a rank that disagrees, if one does.
    if (const std::optional<uint64_t> rank =
            reply_.empty() ? std::nullopt : ParseNumber(reply_[0])) {
      const std::string facts =
          ReadTextFile(save_.repository, FactsPath(transaction_->directory(), *rank),
                       kMaxMetadataFileBytes)
              .value_or("");
      throw Error(Code::kMismatch, Concat("the processes disagree on what they save.",
                                          DescribeDifferences(cluster_.facts, facts, *rank),
                                          "\nAll must make the same calls in the same order. Wrap "
                                          "what is meant to differ in cluster.perRank()"));
    }
    for (const auto& item : save_.items) item->MergeRankIndexes(save_.request.level);
  }

  const ClusterRequest& cluster_;
  std::vector<std::string> reply_;
};

class Follower : public Publisher {
 public:
  Follower(const Save& save, const ClusterRequest& cluster) : save_(save), cluster_(cluster) {}

  Stages Open() override {
    Stages stages = {Ask(cluster_, "awaitInvite", nullptr, Into(reply_)), Do([this] { Begin(); })};
    AppendFingerprinting(save_, stages);
    return stages;
  }

  Stages Close() override {
    Stage files;
    for (const auto& item : save_.items) Append(item->FinishDataFiles(), files);
    return {files, Do([this] {
              for (const auto& item : save_.items) {
                item->LeaveRankIndex(save_.request.path);
                save_.result.written_bytes += item->data_bytes();
              }
            })};
  }

  Stages Commit() override {
    reported_ = true;
    return {Ask(cluster_, "report", nullptr, Into(reply_)), Do([this] {
              save_.result.stored_bytes = ParseNumber(reply_.at(0)).value_or(0);
              save_.result.step_notes = reply_.at(1);
              save_.result.announcement = reply_.at(2);
              RecordCommit(save_, std::nullopt);
            })};
  }

  Stages End(const std::optional<Error>& failure) override {
    Stages stages{Do([this] {
      // Once it has reported, the primary may commit its files, whatever this process has heard.
      if (!reported_) {
        for (const auto& item : save_.items) item->Withdraw();
      }
      save_.items.clear();
    })};
    if (reported_ || !failure) return stages;
    const auto hear = [this](const ServiceOutcome& outcome) {
      const std::vector<std::string>& texts = outcome.reply.texts;
      if (texts.size() == 2) better_error_ = Error(CodeNamed(texts[0]), texts[1]);
      return std::nullopt;
    };
    stages.push_front(Ask(
        cluster_, disagrees_ ? "disagree" : "withdraw",
        [texts = TextsOf(*failure)] { return texts; }, hear));
    return stages;
  }

  std::optional<Error> better_error() const override { return better_error_; }

 private:
  void Begin() {
    const std::string& directory = reply_.at(0);
    try {
      if (reply_.at(1) == DigestOf(cluster_.facts)) {
        if (save_.request.run) SetSource(save_, {reply_.at(2), reply_.at(3) == "1" ? 1U : 0U});
        for (const auto& item : save_.items) item->Begin(directory);
        return;
      }
      WriteDurably(save_.repository.sink(), FactsPath(directory, save_.items.at(0)->plan().rank()),
                   AsBytes(cluster_.facts));
    } catch (const Error& error) {
      if (error.system_error() != ENOENT) throw;
      throw error.In("all processes must save to storage that they share, under the same path");
    }
    disagrees_ = true;
    throw Error(Code::kMismatch, "this process and the primary disagree on what they save");
  }

  const Save save_;
  const ClusterRequest& cluster_;
  std::vector<std::string> reply_;
  bool disagrees_ = false;
  bool reported_ = false;
  std::optional<Error> better_error_;
};

}  // namespace

std::unique_ptr<Publisher> NewClusterPublisher(const Publisher::Save& save,
                                               const ClusterRequest& cluster) {
  if (cluster.is_primary) return std::make_unique<Primary>(save, cluster);
  return std::make_unique<Follower>(save, cluster);
}

}  // namespace tensorkeep
