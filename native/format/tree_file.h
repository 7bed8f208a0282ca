#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/numbering.h"

// The file that holds the exact JavaScript tree. docs/format.md specifies it. Keys and values stay
// JSON text here, which JavaScript writes and parses.
namespace tensorkeep {

// lib/base/options.ts has these two for the trees that do not pass through here.
inline constexpr size_t kMaxTreeRows = 4'000'000;
inline constexpr size_t kMaxTreeDepth = 256;

inline constexpr std::string_view kTreeFileStart = R"({"tree":{"root":)";

// A Tree has a row for each node, parents first, as in lib/tree/table.ts.
struct Tree {
  enum class Tag : uint8_t { kArray, kValue, kRef, kInstance, kKeyed, kList };

  // A Type is what many rows have in common.
  struct Type {
    Tag tag;
    std::string kind;         // Such as "Float32Array" or "Map".
    std::string detail;       // The JSON of an instance's name or an array's sharding, or "".
    uint32_t array_type = 0;  // As StoredLeaf has it, in a tree that was decoded.
  };

  size_t size() const { return type_of.size(); }
  const Type& TypeOf(size_t row) const { return types[type_of[row]]; }

  std::vector<Type> types;
  std::vector<uint32_t> type_of;
  std::vector<uint32_t> ends;     // The row after each row's subtree.
  std::vector<uint32_t> indices;  // The number of an array or a value, or the row that a ref means.
  TextList keys;                  // The JSON of each row's key in its container.
};

// The JSON of the root node. `name_of` gives the name of the nth array, counted in row order.
using NameOfArray = std::function<std::string_view(size_t)>;
std::string EncodeStructure(const Tree& tree, const NameOfArray& name_of);

// The size of that text. Throws kLimit if the tree is too deep to be read back.
size_t SizeOfStructure(const Tree& tree, const NameOfArray& name_of);

struct DecodedTree {
  Tree tree;           // The tree's keys are left empty.
  std::string keys;    // A JSON array with each row's key: a list's child has its index.
  std::string values;  // A JSON array.
};

struct TreeFile {
  DecodedTree tree;
  DecodedTree metadata;
  // The arrays that are PRNG keys, each with the JSON of its implementation's name.
  std::vector<std::pair<uint32_t, std::string>> prng_keys;
  std::string overlaps = "[]";  // JSON.
};

struct StoredLeaf {
  uint32_t array;
  uint32_t type;  // Arrays of one type have the same shape and dtype.
};

// The text may be hostile: this throws kCorrupt or kLimit. No array comes twice in the result, and
// each ref means an earlier row whose subtree has ended.
using FindArray = std::function<std::optional<StoredLeaf>(std::string_view name)>;
TreeFile DecodeTreeFile(std::string_view text, const FindArray& find);

}  // namespace tensorkeep
