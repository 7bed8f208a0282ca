#include "format/orbax_tree.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "format/json.h"
#include "format/layout.h"

namespace tensorkeep {
namespace {

constexpr size_t kLongestKey = 1000;      // In UTF-16 code units.
constexpr size_t kMaxNameBytes = 60'000;  // OCDBT's keys end at 65,535.

constexpr std::string_view kDescriptionEnd =
    R"(},"use_ocdbt":true,"use_zarr3":true,"store_array_data_equal_to_fill_value":true,)"
    R"("custom_metadata":null})";

// Whether the JSON of a key is that of a string which Orbax takes as it is.
bool IsPlainKey(std::string_view json, bool escapes_dots) {
  const auto is_plain = [&](char c) {
    return c >= ' ' && c < 0x7f && c != '\\' && c != '/' && c != '~' && !(escapes_dots && c == '.');
  };
  return json[0] == '"' && json.size() > 2 && json.size() <= kLongestKey + 2 &&
         std::ranges::all_of(json, is_plain);
}

// Whether the JSON of a key is that of a name which JavaScript takes after a dot.
bool IsIdentifier(std::string_view json) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto is_allowed = [&](char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$';
  };
  return json[0] == '"' && json.size() > 2 && !is_digit(json[1]) &&
         std::ranges::all_of(Unquoted(json), is_allowed);
}

void AppendPercentEncoded(std::u16string& out, char16_t unit) {
  out += unit > 0xff ? u"%u" : u"%";
  for (int shift = unit > 0xff ? 12 : 4; shift >= 0; shift -= 4)
    out += u"0123456789ABCDEF"[unit >> shift & 15];
}

// `escaped` are further characters to percent-encode.
std::u16string SpellKey(std::u16string_view key, std::u16string_view escaped) {
  key = key.substr(0, kLongestKey);
  const auto is_high = [&](size_t i) { return i < key.size() && key[i] >> 10 == 0xd800 >> 10; };
  const auto is_low = [&](size_t i) { return i < key.size() && key[i] >> 10 == 0xdc00 >> 10; };
  std::u16string spelt;
  for (size_t i = 0; i < key.size(); ++i) {
    const bool is_control = key[i] < 0x20 || (key[i] >= 0x7f && key[i] < 0xa0);
    const bool is_lone = (is_high(i) && !is_low(i + 1)) || (is_low(i) && !is_high(i - 1));
    // TensorStore takes names for paths: an empty one, or a slash at either end, is ambiguous.
    const bool is_outer_slash = key[i] == '/' && (i == 0 || i + 1 == key.size());
    if (is_control || is_lone || is_outer_slash || escaped.find(key[i]) != escaped.npos) {
      AppendPercentEncoded(spelt, key[i]);
    } else {
      spelt += key[i];
    }
  }
  return spelt.empty() ? u"%" : spelt;
}

std::string ToBase64Url(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
  std::string digits;
  for (size_t at = 0; at < text.size(); at += 3) {
    const std::string_view group = text.substr(at, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < 3; ++i)
      bits = bits << 8 | (i < group.size() ? static_cast<uint8_t>(group[i]) : 0);
    for (size_t i = 0; i < 4; ++i)
      digits += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return digits;
}

void CheckDocumentSize(std::string_view subject, size_t bytes) {
  if (bytes <= kMaxMetadataFileBytes) return;
  throw Error(Code::kLimit, Concat(subject, " would take more than ", kMaxMetadataFileBytes / kMiB,
                                   " MiB; keep bulk data in typed arrays or Buffers"));
}

}  // namespace

// A Leaf is a row without children, under one of its paths.
struct OrbaxTree::Leaf {
  // The lengths of the three texts.
  using Lengths = std::array<size_t, 3>;

  Lengths lengths() const { return {name.size(), tuple.size(), steps.size()}; }

  // Goes back to a container, and from there to one of its children.
  void Descend(const Lengths& container, std::string_view key, bool is_index) {
    name.resize(container[0]);
    tuple.resize(container[1]);
    steps.resize(container[2]);
    const bool is_first = is_shallow = steps.empty();
    name.append(is_first ? "" : ".").append(key);
    if (name.size() > kMaxNameBytes) {
      throw Error(Code::kLimit, Concat("The keys of one path add up to more than ", kMaxNameBytes,
                                       " bytes: ", name.substr(0, 80), "..."));
    }
    in_python.clear();
    AppendEscaped(in_python, key, '\'');
    AppendEscaped(tuple.append(is_first ? "'" : ", '"), in_python);
    tuple += '\'';
    AppendEscaped(steps.append(is_first ? "" : ",").append(R"({"key":")"), key);
    steps.append(R"(","key_type":)").append(is_index ? "1}" : "2}");
  }

  size_t row = 0;
  std::string name;
  std::string tuple;        // The keys as Python prints them, escaped for JSON.
  std::string steps;        // The elements of its key_metadata.
  bool is_shallow = false;  // Whether it has just one key.
  std::string in_python;    // Room for one key.
};

OrbaxTree::OrbaxTree(Spec spec, Names& names) : spec_(std::move(spec)) {
  SpellKeys(false);
  if (HasEqualNames()) SpellKeys(true);
  strings_before_ = {};
  Name(names);
}

std::optional<std::string> OrbaxTree::PathOf(size_t nth) const {
  size_t target = 0;
  for (size_t seen = 0; target < tree().size(); ++target) {
    if (tree().TypeOf(target).tag == Tree::Tag::kArray && seen++ == nth) break;
  }
  if (target == tree().size()) return std::nullopt;
  std::string path;
  for (size_t row = 0; row != target;) {
    if (tree().TypeOf(row++).tag == Tree::Tag::kInstance) continue;
    while (tree().ends[row] <= target) row = tree().ends[row];
    const std::string_view key = tree().keys[row];
    if (const auto text = spec_.key_texts.find(row); text != spec_.key_texts.end()) {
      path += Concat("[", Unquoted(text->second), "]");
    } else {
      path += IsIdentifier(key) ? Concat(path.empty() ? "" : ".", Unquoted(key))
                                : Concat("[", key, "]");
    }
  }
  return path.empty() ? "(root)" : path;
}

size_t OrbaxTree::ContentOf(size_t row) const {
  for (;;) {
    const Tree::Tag tag = tree().TypeOf(row).tag;
    if (tag == Tree::Tag::kInstance) {
      ++row;
    } else if (tag == Tree::Tag::kRef && TypeOf(row).value_type.empty()) {
      row = tree().indices[row];
    } else {
      return row;
    }
  }
}

void OrbaxTree::SpellKeys(bool escapes_dots) {
  std::map<size_t, std::string> odd;
  for (size_t row = 0; row < tree().size(); ++row) {
    if (tree().TypeOf(row).tag != Tree::Tag::kKeyed) continue;
    size_t child = row + 1;
    while (child < tree().ends[row] && IsPlainKey(tree().keys[child], escapes_dots))
      child = tree().ends[child];
    if (child < tree().ends[row]) SpellOddKeys(row, escapes_dots, odd);
  }
  spelt_ = {};
  auto next = odd.begin();
  for (size_t row = 0; row < tree().size(); ++row) {
    const std::string_view json = tree().keys[row];
    if (next != odd.end() && next->first == row) {
      spelt_.Add(next++->second);
    } else {
      spelt_.Add(json[0] == '"' ? Unquoted(json) : json);
    }
  }
}

// Keys that do not have to change keep their spelling, and the others make way.
void OrbaxTree::SpellOddKeys(size_t container, bool escapes_dots,
                             std::map<size_t, std::string>& spelt) {
  std::unordered_set<std::string> taken;
  std::vector<std::pair<size_t, size_t>> changed;  // Rows, with their places in the container.
  for (size_t row = container + 1, place = 0; row < tree().ends[container];
       row = tree().ends[row], ++place) {
    const auto text = spec_.key_texts.find(row);
    const bool is_string = text == spec_.key_texts.end();
    const std::u16string key = UnitsOfJsonString(is_string ? tree().keys[row] : text->second);
    std::u16string escaped = escapes_dots ? u"." : u"";
    // Orbax finds a string by using its name as a JSON pointer.
    if (key.find_first_of(u"/~") != key.npos && HoldsString(row)) escaped += u"/~";
    const std::u16string units = SpellKey(key, escaped);
    spelt[row] = ToUtf8(units);
    if (is_string && units == key) {
      taken.insert(spelt[row]);
    } else {
      changed.emplace_back(row, place);
    }
  }
  for (const auto& [row, place] : changed) {
    while (!taken.insert(spelt[row]).second) spelt[row] += Concat("#", place);
  }
}

bool OrbaxTree::HoldsString(size_t row) {
  const auto holds = [this](size_t top) {
    return strings_before_[tree().ends[top]] > strings_before_[top];
  };
  if (strings_before_.empty()) {
    strings_before_.push_back(0);
    for (size_t next = 0; next < tree().size(); ++next) {
      const bool is_ref = tree().TypeOf(next).tag == Tree::Tag::kRef;
      const bool counts =
          TypeOf(next).value_type == "string" || (is_ref && holds(tree().indices[next]));
      strings_before_.push_back(strings_before_.back() + (counts ? 1 : 0));
    }
  }
  return holds(row);
}

// Paths through refs can be far longer than the tree is deep, so this does not recurse.
void OrbaxTree::ForEachLeaf(const auto& visit) const {
  struct Level {
    size_t next;
    size_t end;
    bool is_list;
    Leaf::Lengths lengths;
  };
  Leaf leaf;
  std::vector<Level> levels;
  const auto enter = [&](size_t row) {
    leaf.row = ContentOf(row);
    const size_t end = tree().ends[leaf.row];
    if (end == leaf.row + 1) return visit(leaf);
    levels.push_back(
        {leaf.row + 1, end, tree().TypeOf(leaf.row).tag == Tree::Tag::kList, leaf.lengths()});
  };
  // Before 0.12, Orbax's root has to be a container with something in it.
  if (tree().ends[ContentOf(0)] == ContentOf(0) + 1 && !spec_.is_root_a_leaf)
    leaf.Descend({}, "value", false);
  for (enter(0); !levels.empty();) {
    Level& level = levels.back();
    const size_t row = level.next;
    if (row == level.end) {
      levels.pop_back();
      continue;
    }
    level.next = tree().ends[row];
    leaf.Descend(level.lengths, spelt_[row], level.is_list);
    enter(row);
  }
}

// Only a key with a dot can give two leaves one name.
bool OrbaxTree::HasEqualNames() const {
  size_t row = 0;
  while (row < tree().size() && spelt_[row].find('.') == std::string_view::npos) ++row;
  if (row == tree().size()) return false;
  Numbering names;
  size_t count = 0;
  ForEachLeaf([&](const Leaf& leaf) {
    CheckDocumentSize("The tree's paths", names.bytes());
    names.NumberOf(leaf.name);
    ++count;
  });
  return names.size() < count;
}

void OrbaxTree::PutEntry(const Leaf& leaf, const auto& put) const {
  const std::string& type = TypeOf(leaf.row).value_type;
  const bool is_empty = !TypeOf(leaf.row).array_type && type != "string";
  const auto put_all = [&](const auto&... parts) { (put(parts), ...); };
  put_all("\"(", leaf.tuple, leaf.is_shallow ? ",)" : ")", R"(":{"key_metadata":[)", leaf.steps,
          R"(],"value_metadata":{"value_type":")", type, R"(","skip_deserialize":)",
          is_empty ? "true}}," : "false}},");
}

// Orbax's record of shardings has JSON text within JSON, by each array's name in base64url.
void OrbaxTree::PutSharding(const Leaf& leaf, const auto& put) const {
  const std::string& sharding = TypeOf(leaf.row).sharding;
  if (!sharding.empty()) put(Concat("\"", ToBase64Url(leaf.name), "\":", sharding, ","));
}

void OrbaxTree::Name(Names& names) {
  Names others;  // The scalars.
  std::vector<std::string> aliases;
  std::vector<uint32_t> array_of(tree().size(), UINT32_MAX);
  size_t name_bytes = 0;
  ForEachLeaf([&](const Leaf& leaf) {
    PutEntry(leaf, [&](std::string_view part) { description_bytes_ += part.size(); });
    PutSharding(leaf, [&](std::string_view part) { shardings_bytes_ += part.size(); });
    CheckDocumentSize("The tree's paths", description_bytes_);
    CheckDocumentSize("The tree's shardings", shardings_bytes_);
    const Type& type = TypeOf(leaf.row);
    const auto row = static_cast<uint32_t>(leaf.row);
    if (type.is_reported) names.reported.emplace_back(row, leaf.name);
    if (!type.array_type) return;
    if ((name_bytes += leaf.name.size()) > kMaxTreeFileBytes) {
      throw Error(Code::kLimit, Concat("The tree's paths would take more than ",
                                       kMaxTreeFileBytes / kMiB, " MiB"));
    }
    if (array_of[row] != UINT32_MAX) {
      aliases.push_back(leaf.name);
      return names.alias_of.push_back(array_of[row]);
    }
    const bool is_tensor = tree().TypeOf(row).tag == Tree::Tag::kArray;
    if (is_tensor) {
      array_of[row] = static_cast<uint32_t>(names.arrays.size());
    } else {
      names.scalar_rows.push_back(row);
    }
    (is_tensor ? names : others).arrays.push_back(leaf.name);
    (is_tensor ? names : others).type_of.push_back(*type.array_type);
  });
  std::ranges::move(others.arrays, std::back_inserter(names.arrays));
  std::ranges::move(others.type_of, std::back_inserter(names.type_of));
  std::ranges::move(aliases, std::back_inserter(names.arrays));
}

std::string OrbaxTree::Description() const {
  std::string text = Concat(kOrbaxTreeStart, R"(,"tree_metadata":{)");
  text.reserve(text.size() + description_bytes_ + kDescriptionEnd.size());
  ForEachLeaf(
      [&](const Leaf& leaf) { PutEntry(leaf, [&](std::string_view part) { text += part; }); });
  text.pop_back();
  text += kDescriptionEnd;
  return text;
}

std::string OrbaxTree::Shardings() const {
  std::string text = "{";
  ForEachLeaf(
      [&](const Leaf& leaf) { PutSharding(leaf, [&](std::string_view part) { text += part; }); });
  text.back() = '}';
  return text;
}

std::vector<Document> OrbaxTree::DocumentsOf(const std::shared_ptr<const OrbaxTree>& tree) {
  std::vector<Document> documents;
  if (tree->spec_.is_described) {
    documents.push_back({.name = std::string(kOrbaxTreeFile),
                         .make_start = [tree] { return tree->Description(); }});
  }
  if (tree->shardings_bytes_ > 0)
    documents.push_back({.name = "_sharding", .make_start = [tree] { return tree->Shardings(); }});
  return documents;
}

}  // namespace tensorkeep
