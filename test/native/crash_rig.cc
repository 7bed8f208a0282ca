#include "crash_rig.h"

#include <regex>

namespace tensorkeep {

using Fate = SimulatedDisk::Fate;

bool SyncFilter::operator()(const SimulatedDisk::Operation& operation) {
  if (operation.name != "sync") return true;
  static const std::regex random_part("[0-9a-f]{16}");
  std::string name = std::regex_replace(operation.path, random_part, "*");
  while (!seen.insert(name).second) name += " again";
  return name != left_out_;
}

std::unique_ptr<SimulatedDisk> CrashRig::NewDisk() {
  SimulatedDisk disk;
  disk.can_exchange = scenario_ != Scenario::kOverwriteWithoutExchange;
  disk.is_windows = scenario_ == Scenario::kOverwriteOnWindows;
  if (scenario_ != Scenario::kFirstSave) Save(disk, old, kTarget);
  return disk.AfterPowerLoss([](size_t) { return Fate::kKept; });
}

Found CrashRig::Look(SimulatedDisk& disk) {
  try {
    const std::vector<Data> arrays = Restore(disk, kTarget, old);
    if (arrays == old.arrays()) return Found::kOld;
    return arrays == fresh.arrays() ? Found::kNew : Found::kBroken;
  } catch (const Error& error) {
    const bool absent = error.code() == Code::kNotFound && !disk.Stat(kTarget).exists();
    return absent ? Found::kNothing : Found::kBroken;
  }
}

std::vector<std::unique_ptr<SimulatedDisk>> CrashRig::Moments(SimulatedDisk& disk,
                                                              const std::function<void()>& work) {
  std::vector<std::unique_ptr<SimulatedDisk>> moments;
  const auto inner = disk.before;
  disk.before = [&](const SimulatedDisk::Operation& operation) {
    if (operation.changes) moments.push_back(disk.AfterKill());
    return !inner || inner(operation);
  };
  work();
  disk.before = nullptr;
  return moments;
}

void CrashRig::ForEachPowerLoss(const SimulatedDisk& disk, size_t mixtures,
                                const std::function<void(SimulatedDisk&)>& visit) {
  const size_t count = disk.UnsyncedCount();
  const auto one_apart = [&](size_t which, Fate its, Fate others) {
    visit(*disk.AfterPowerLoss([&](size_t i) { return i == which ? its : others; }));
  };
  one_apart(count, Fate::kLost, Fate::kLost);
  one_apart(count, Fate::kKept, Fate::kKept);
  for (size_t which = 0; which < count; ++which) {
    one_apart(which, Fate::kLost, Fate::kKept);
    one_apart(which, Fate::kTorn, Fate::kKept);
    one_apart(which, Fate::kKept, Fate::kLost);
  }
  constexpr Fate kMix[] = {Fate::kKept, Fate::kKept, Fate::kLost, Fate::kTorn};
  std::mt19937 random(count);
  for (size_t i = 0; i < mixtures && count > 1; ++i) {
    visit(*disk.AfterPowerLoss([&](size_t) { return kMix[random() % 4]; }));
  }
}

bool CrashRig::Recovers(SimulatedDisk& disk) {
  return !Save(disk, fresh, kTarget) && Look(disk) == Found::kNew &&
         Leftovers(disk, kTarget).empty();
}

}  // namespace tensorkeep
