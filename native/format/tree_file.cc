#include "format/tree_file.h"

#include "base/error.h"
#include "format/json.h"
#include "format/layout.h"

namespace tensorkeep {
namespace {

using Tag = Tree::Tag;

void CheckDepth(size_t depth) {
  if (depth <= kMaxTreeDepth) return;
  throw Error(Code::kLimit, Concat("The tree is more than ", kMaxTreeDepth, " levels deep"));
}

// A StructureWriter gives the parts of the text to `put`, in order.
template <typename Put>
class StructureWriter {
 public:
  StructureWriter(const Tree& tree, const NameOfArray& name_of, Put put)
      : tree_(tree), name_of_(name_of), put_(put) {}

  void Write(size_t row = 0, size_t depth = 0) {
    CheckDepth(depth);
    const Tree::Type& type = tree_.TypeOf(row);
    if (type.tag == Tag::kValue) return Add(std::to_string(tree_.indices[row]));
    if (type.tag == Tag::kRef) return Add("[\"Ref\",", std::to_string(tree_.indices[row]), "]");
    if (type.tag == Tag::kInstance) {
      Add("[\"Instance\",", type.detail, ",");
      Write(row + 1, depth + 1);
    } else if (type.tag == Tag::kArray) {
      name_.clear();
      AppendEscaped(name_, name_of_(arrays_++));
      Add("[\"", type.kind, "\",\"", name_, type.detail.empty() ? "\"" : "\",", type.detail);
    } else {
      Add("[\"", type.kind, "\"");
      AddList(row, [&](size_t child) { Write(child, depth + 1); });
      if (type.tag == Tag::kKeyed) AddList(row, [&](size_t child) { Add(tree_.keys[child]); });
    }
    Add("]");
  }

 private:
  void Add(const auto&... parts) { (put_(parts), ...); }

  void AddList(size_t row, const auto& add) {
    Add(",[");
    for (size_t child = row + 1; child < tree_.ends[row]; child = tree_.ends[child]) {
      if (child > row + 1) Add(",");
      add(child);
    }
    Add("]");
  }

  const Tree& tree_;
  const NameOfArray& name_of_;
  Put put_;
  std::string name_;
  size_t arrays_ = 0;
};

std::optional<StoredLeaf> FindByJson(const FindArray& find, std::string_view name) {
  return name.find('\\') == name.npos ? find(Unquoted(name))
                                      : find(ToUtf8(UnitsOfJsonString(name)));
}

class TreeParser {
 public:
  TreeParser(JsonReader& json, const FindArray& find) : json_(json), find_(find) {}

  DecodedTree Parse() && {
    json_.ForEach('{', '}', [&] {
      const std::string_view name = json_.TakeString();
      json_.Take(':');
      if (name == "\"root\"" && tree_.size() == 0) return ParseNode(0);
      const std::string_view value = json_.TakeValue();
      if (name == "\"values\"") result_.values = value;
    });
    if (tree_.size() == 0 || result_.values.empty())
      throw Corrupt("a tree lacks its root or values");
    result_.keys = "[null";
    for (size_t row = 1; row < keys_.size(); ++row) {
      result_.keys += ',';
      if (keys_[row].text.empty()) {
        result_.keys += std::to_string(keys_[row].position);
      } else {
        result_.keys += keys_[row].text;
      }
    }
    result_.keys += ']';
    return std::move(result_);
  }

 private:
  struct Key {
    std::string_view text;
    uint32_t position = 0;
  };

  void ParseNode(size_t depth, uint32_t position = 0) {
    CheckDepth(depth);
    const size_t row = tree_.size();
    if (row == kMaxTreeRows) {
      throw Error(Code::kLimit,
                  Concat("The tree has more than ", kMaxTreeRows, " leaves and containers"));
    }
    tree_.type_of.push_back(0);
    tree_.ends.push_back(0);  // It stays 0 until the subtree has ended, so no ref can make a cycle.
    tree_.indices.push_back(0);
    keys_.push_back({.position = position});
    if (json_.TryToTake('[')) {
      const std::string_view kind = Unquoted(json_.TakeString());
      json_.Take(',');
      ParseContent(row, kind, depth);
      json_.Take(']');
    } else {
      SetType(row, Tag::kValue);
      tree_.indices[row] = TakeNumber();
    }
    tree_.ends[row] = static_cast<uint32_t>(tree_.size());
  }

  void ParseContent(size_t row, std::string_view kind, size_t depth) {
    if (kind == "Ref") return ParseRef(row);
    if (kind == "Instance") {
      SetType(row, Tag::kInstance, "", json_.TakeString());
      json_.Take(',');
      return ParseNode(depth + 1);
    }
    if (json_.Peek() == '"') return ParseArray(row, kind);
    const bool is_keyed = kind == "Object" || kind == "BareObject" || kind == "Map";
    if (!is_keyed && kind != "Array" && kind != "Set" && kind != "MapEntries")
      throw Corrupt("\"", kind.substr(0, 60), "\" is no kind of node");
    SetType(row, is_keyed ? Tag::kKeyed : Tag::kList, kind);
    uint32_t position = 0;
    json_.ForEach('[', ']', [&] {
      const size_t child = tree_.size();
      ParseNode(depth + 1, position++);
      if (kind == "MapEntries" && !IsPair(child)) throw Corrupt("an entry of a Map is no pair");
    });
    if (is_keyed) ParseKeys(row, kind);
  }

  void ParseRef(size_t row) {
    const uint32_t target = tree_.indices[row] = TakeNumber();
    if (target >= row || tree_.ends[target] == 0 || tree_.TypeOf(target).tag == Tag::kValue ||
        tree_.TypeOf(target).tag == Tag::kRef) {
      throw Corrupt("a Ref means no earlier object");
    }
    SetType(row, Tag::kRef);
  }

  void ParseArray(size_t row, std::string_view kind) {
    const std::string_view name = json_.TakeString();
    const std::optional<StoredLeaf> leaf = FindByJson(find_, name);
    if (!leaf) throw Corrupt("the index has no array ", name.substr(0, 60));
    if (leaf->array >= is_used_.size()) is_used_.resize(2 * size_t{leaf->array} + 1);
    if (is_used_[leaf->array]) throw Corrupt("the array ", name.substr(0, 60), " is named twice");
    is_used_[leaf->array] = true;
    tree_.indices[row] = leaf->array;
    SetType(row, Tag::kArray, kind, json_.TryToTake(',') ? json_.TakeValue() : "", leaf->type);
  }

  void ParseKeys(size_t row, std::string_view kind) {
    const auto misfit = [&] { return Corrupt("the keys of a ", kind, " do not fit it"); };
    if (!json_.TryToTake(',')) throw misfit();
    size_t child = row + 1;
    json_.ForEach('[', ']', [&] {
      if (child == tree_.size() || (kind != "Map" && json_.Peek() != '"')) throw misfit();
      keys_[child].text = json_.TakeValue();
      child = tree_.ends[child];
    });
    if (child != tree_.size()) throw misfit();
  }

  bool IsPair(size_t row) const {
    const size_t end = tree_.ends[row];
    return tree_.TypeOf(row).tag == Tag::kList && tree_.TypeOf(row).kind == "Array" &&
           row + 1 < end && tree_.ends[row + 1] < end && tree_.ends[tree_.ends[row + 1]] == end;
  }

  uint32_t TakeNumber() {
    const std::string_view text = json_.TakeValue();
    const uint64_t number = ParseNumber(text).value_or(UINT64_MAX);
    if (number >= kMaxTreeRows) throw Corrupt(text.substr(0, 60), " is no node");
    return static_cast<uint32_t>(number);
  }

  void SetType(size_t row, Tag tag, std::string_view kind = "", std::string_view detail = "",
               uint32_t array_type = 0) {
    const uint32_t numbers[] = {static_cast<uint32_t>(tag), array_type,
                                static_cast<uint32_t>(kind.size())};
    type_key_.assign(reinterpret_cast<const char*>(numbers), sizeof numbers);
    tree_.type_of[row] = type_numbers_.NumberOf(type_key_.append(kind).append(detail));
    if (tree_.type_of[row] == tree_.types.size())
      tree_.types.push_back({tag, std::string(kind), std::string(detail), array_type});
  }

  JsonReader& json_;
  const FindArray& find_;
  DecodedTree result_;
  Tree& tree_ = result_.tree;
  std::vector<Key> keys_;
  std::vector<bool> is_used_;
  Numbering type_numbers_;
  std::string type_key_;
};

void ParsePrngKeys(JsonReader& json, const FindArray& find, TreeFile& file) {
  json.ForEach('[', ']', [&] {
    json.Take('[');
    const std::optional<StoredLeaf> leaf = FindByJson(find, json.TakeString());
    json.Take(',');
    const std::string_view implementation = json.TakeString();
    json.Take(']');
    if (leaf && file.prng_keys.size() < kMaxTreeRows)
      file.prng_keys.emplace_back(leaf->array, implementation);
  });
}

}  // namespace

std::string EncodeStructure(const Tree& tree, const NameOfArray& name_of) {
  std::string text;
  StructureWriter(tree, name_of, [&text](std::string_view part) { text += part; }).Write();
  return text;
}

size_t SizeOfStructure(const Tree& tree, const NameOfArray& name_of) {
  size_t size = 0;
  StructureWriter(tree, name_of, [&size](std::string_view part) { size += part.size(); }).Write();
  return size;
}

TreeFile DecodeTreeFile(std::string_view text, const FindArray& find) {
  const FindArray find_none = [](std::string_view) { return std::nullopt; };
  TreeFile file;
  try {
    JsonReader json(text, 12 * kMaxTreeRows);
    json.ForEach('{', '}', [&] {
      const std::string_view name = json.TakeString();
      json.Take(':');
      if (name == "\"tree\"") {
        file.tree = TreeParser(json, find).Parse();
      } else if (name == "\"metadata\"") {
        file.metadata = TreeParser(json, find_none).Parse();
      } else if (name == "\"prngKeys\"") {
        ParsePrngKeys(json, find, file);
      } else if (name == "\"overlaps\"") {
        file.overlaps = json.TakeValue();
      } else {
        json.TakeValue();
      }
    });
    json.CheckEnd();
    if (file.tree.keys.empty() || file.metadata.keys.empty()) throw Corrupt("it lacks a tree");
  } catch (const Error& error) {
    throw error.InIfCorrupt(Concat(kTreeFile, " is malformed"));
  }
  return file;
}

}  // namespace tensorkeep
