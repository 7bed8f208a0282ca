#pragma once

#include "rig.h"
#include "simulated_disk.h"

namespace tensorkeep {

inline const std::string kTarget = "/runs/a/step";

enum class Scenario { kFirstSave, kOverwrite, kOverwriteWithoutExchange, kOverwriteOnWindows };

inline constexpr Scenario kScenarios[] = {Scenario::kFirstSave, Scenario::kOverwrite,
                                          Scenario::kOverwriteWithoutExchange,
                                          Scenario::kOverwriteOnWindows};

// What a reader finds at kTarget.
enum class Found { kNothing, kOld, kNew, kBroken };

// Names each sync of a run by its path, without the random parts, and leaves out one of them.
class SyncFilter {
 public:
  explicit SyncFilter(std::string left_out = "") : left_out_(std::move(left_out)) {}

  bool operator()(const SimulatedDisk::Operation& operation);

  std::set<std::string> seen;

 private:
  std::string left_out_;
};

// Saves `fresh` to kTarget, where `old` may be, and judges what is left when that is cut off.
class CrashRig : public Rig {
 public:
  explicit CrashRig(Scenario scenario) : scenario_(scenario) {}

  // A durable disk as it is before the save.
  std::unique_ptr<SimulatedDisk> NewDisk();
  Found before() const { return scenario_ == Scenario::kFirstSave ? Found::kNothing : Found::kOld; }

  Found Look(SimulatedDisk& disk);

  // The disk as it is before each operation of `work` that changes it. `disk.before` still applies.
  static std::vector<std::unique_ptr<SimulatedDisk>> Moments(SimulatedDisk& disk,
                                                             const std::function<void()>& work);

  // Visits ways in which a power loss can leave the disk: nothing kept, all kept, each unsynced
  // change alone lost, torn or kept, and `mixtures` random mixtures.
  static void ForEachPowerLoss(const SimulatedDisk& disk, size_t mixtures,
                               const std::function<void(SimulatedDisk&)>& visit);

  // Whether a save to the disk commits, and leaves nothing else behind.
  bool Recovers(SimulatedDisk& disk);

  const State old{1};
  const State fresh{2};

 private:
  Scenario scenario_;
};

}  // namespace tensorkeep
