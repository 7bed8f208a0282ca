#include "commit/store_index.h"

#include <algorithm>
#include <map>

#include "commit/store_scratch.h"
#include "format/notices.h"
#include "storage/files.h"

namespace tensorkeep {
namespace {

// An index of another version is ignored. It must change with what ReadStep finds in a step.
constexpr std::string_view kIndexVersion = "1";
constexpr size_t kMaxIndexEntryBytes = 256 * kKiB;
constexpr size_t kMaxIndexBytes = 15 * kMiB;  // A notice has at most 16.

// A record is a row of fields, each `<length>:<bytes>`. A field may be a record.
std::string EncodeRecord(std::span<const std::string> fields) {
  std::string record;
  for (const std::string& field : fields) record += Concat(field.size(), ":", field);
  return record;
}

std::vector<std::string> DecodeRecord(std::string_view record) {
  std::vector<std::string> fields;
  while (!record.empty()) {
    const std::optional<uint64_t> size = ParseNumber(TakeUntil(record, ':'));
    if (!size || *size > record.size()) throw Corrupt("a field is cut short");
    fields.emplace_back(record.substr(0, *size));
    record.remove_prefix(*size);
  }
  return fields;
}

using Pairs = std::map<std::string, std::string>;

std::string EncodePairs(const Pairs& pairs) {
  std::string record;
  for (const auto& [key, value] : pairs) record += EncodeRecord(std::array{key, value});
  return record;
}

Pairs DecodePairs(std::string_view record) {
  std::vector<std::string> fields = DecodeRecord(record);
  if (fields.size() % 2 != 0) throw Corrupt("a key has no value");
  Pairs pairs;
  for (size_t i = 0; i < fields.size(); i += 2) pairs[fields[i]] = std::move(fields[i + 1]);
  return pairs;
}

std::string EncodeStep(const StepFiles& step) {
  Pairs inner;
  for (const auto& [name, names] : step.inner_names) inner[name] = EncodeRecord(names);
  return EncodeRecord(std::array{
      EncodeRecord(step.names), EncodePairs(inner), std::string(step.is_sealed ? "sealed" : ""),
      step.step_text, step.metrics_text, step.notes_text, EncodePairs(step.late_metrics)});
}

StepFiles DecodeStep(std::string_view record) {
  const std::vector<std::string> fields = DecodeRecord(record);
  if (fields.size() != 7) throw Corrupt("a step has other fields");
  StepFiles step{.kind = StepFiles::Kind::kDirectory,
                 .names = DecodeRecord(fields[0]),
                 .is_sealed = !fields[2].empty(),
                 .step_text = fields[3],
                 .metrics_text = fields[4],
                 .notes_text = fields[5],
                 .late_metrics = DecodePairs(fields[6])};
  for (const auto& [name, names] : DecodePairs(fields[1]))
    step.inner_names[name] = DecodeRecord(names);
  return step;
}

// The steps of an index, by the keys that KeysOf gives.
using StepIndex = std::map<std::string, StepFiles>;

StepIndex ReadIndex(Source& source, const std::string& directory) {
  try {
    const std::string text = ReadNotice(source, JoinPath(directory, kStepIndexFile)).value_or("");
    StepIndex index;
    const std::string entries = DecodePairs(text)[std::string(kIndexVersion)];
    for (const auto& [key, step] : DecodePairs(entries)) index[key] = DecodeStep(step);
    return index;
  } catch (const Error& error) {
    // It is not found if it is replaced between two reads.
    if (error.code() != Code::kCorrupt && error.code() != Code::kNotFound) throw;
    return {};
  }
}

uint64_t Fnv1a(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<uint8_t>(c)) * 0x100000001b3;
  return hash;
}

// `<name>/<fingerprint>` by path, for the prefixes in the directory that are named like steps and
// have no scratch.
Pairs KeysOf(const std::string& directory, std::span<const ObjectInfo> objects) {
  std::map<std::string, std::vector<std::string>> listings;
  std::vector<std::string> busy;
  for (const ObjectInfo& object : objects) {
    const std::string_view below = std::string_view(object.url).substr(directory.size() + 1);
    const std::string name(below.substr(0, below.find('/')));
    if (name == below || name.empty() || name.back() < '0' || name.back() > '9') continue;
    listings[name].push_back(Concat(below, "\n", object.size, "\n", object.etag));
    if (StoreScratch::Of(Concat("/", below))) busy.push_back(name);
  }
  for (const std::string& name : busy) listings.erase(name);
  Pairs keys;
  for (auto& [name, listing] : listings) {
    std::ranges::sort(listing);
    keys[JoinPath(directory, name)] = Concat(name, "/", Fnv1a(EncodeRecord(listing)));
  }
  return keys;
}

}  // namespace

std::vector<ObjectInfo> ListForIndex(ObjectStore& store, const std::string& directory,
                                     size_t steps) {
  const size_t most = 2000 + 250 * steps;
  size_t seen = 0;
  std::vector<ObjectInfo> objects =
      ListObjects(store, directory + "/", false, [&](const ObjectInfo&) { return ++seen > most; });
  if (seen <= most) return objects;
  if (!std::ranges::is_sorted(objects, {}, &ObjectInfo::url)) return {};
  const std::string& url = objects.back().url;
  const std::string cut = url.substr(0, url.find('/', directory.size() + 1)) + "/";
  std::erase_if(objects, [&](const ObjectInfo& object) { return object.url.starts_with(cut); });
  return objects;
}

std::vector<StepFiles> ReadIndexedSteps(Repository& repository, ObjectStore& store,
                                        const std::string& directory,
                                        std::span<const std::string> paths) {
  const StepIndex index =
      paths.size() < kLeastIndexedSteps ? StepIndex() : ReadIndex(repository, directory);
  const Pairs keys =
      index.empty() ? Pairs() : KeysOf(directory, ListForIndex(store, directory, paths.size()));
  std::vector<StepFiles> steps(paths.size());
  SeveralAtOnce(paths.size(), [&](size_t i) {
    const auto key = keys.find(paths[i]);
    const auto known = key == keys.end() ? index.end() : index.find(key->second);
    steps[i] = known == index.end() ? repository.ReadStep(paths[i]) : known->second;
  });
  return steps;
}

void UpdateStepIndex(Repository& repository, ObjectStore& store, const std::string& directory,
                     std::span<const ObjectInfo> objects) {
  const Pairs keys = KeysOf(directory, objects);
  if (keys.size() < kLeastIndexedSteps) return;
  const StepIndex old = ReadIndex(repository, directory);
  const std::vector<std::pair<std::string, std::string>> steps(keys.begin(), keys.end());
  std::vector<std::string> records(steps.size());
  SeveralAtOnce(steps.size(), [&](size_t i) {
    const auto& [path, key] = steps[i];
    if (const auto known = old.find(key); known != old.end()) {
      records[i] = EncodeStep(known->second);
      return;
    }
    const StepFiles step = repository.ReadStep(path);
    if (step.kind != StepFiles::Kind::kDirectory || step.damage || step.loss) return;
    // What was read goes with the fingerprint only if that is the same before and after.
    if (KeysOf(directory, ListObjects(store, path + "/", false))[path] == key)
      records[i] = EncodeStep(step);
  });
  Pairs entries;
  size_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const std::string& key = steps[i].second;
    if (records[i].empty() || records[i].size() > kMaxIndexEntryBytes) continue;
    bytes += key.size() + records[i].size();
    if (bytes <= kMaxIndexBytes) entries[key] = std::move(records[i]);
  }
  const auto is_same = [](const auto& a, const auto& b) { return a.first == b.first; };
  if (std::ranges::equal(entries, old, is_same)) return;
  const std::string text = EncodePairs({{std::string(kIndexVersion), EncodePairs(entries)}});
  store.Put(JoinPath(directory, kStepIndexFile), AsBytes(EncodeNotice(text)), {});
}

}  // namespace tensorkeep
