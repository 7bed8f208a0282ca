#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "format/sealed_directory.h"
#include "format/tree_file.h"

namespace tensorkeep {

// Orbax's tree file starts so when we wrote it: the last sign of that if our own files are lost.
inline constexpr std::string_view kOrbaxTreeStart = R"({"writer":"tensorkeep")";

// An OrbaxTree is a tree as Orbax stores it. Each leaf has a name, which is its keys joined by
// dots, and keys are kept as they are wherever Orbax can take them. Orbax knows nothing of shared
// objects, so a shared container's leaves come once for each of its paths. Immutable.
class OrbaxTree {
 public:
  // A Type is what Orbax is told of the rows of one Tree::Type.
  struct Type {
    // The value_type of a leaf or an empty container. A ref that has one is a leaf itself.
    std::string value_type;
    std::optional<uint32_t> array_type;  // Set if the leaf is stored as an array.
    std::string sharding;                // The leaf's entry in Orbax's record of shardings, or "".
    bool is_reported = false;            // Whether Names lists the leaf.
  };

  struct Spec {
    Tree tree;
    std::vector<Type> types;
    // The JSON of the text that stands for a Map's key which is no string, by row.
    std::map<uint32_t, std::string> key_texts;
    bool is_root_a_leaf = false;  // Whether a root without children stays a leaf, as in Orbax 0.12.
    bool is_described = true;     // Whether Orbax gets a description of the tree.
  };

  // Names are what the leaves are called in the store.
  struct Names {
    // The tensors come first, then the scalars, and then the further names of shared tensors.
    std::vector<std::string> arrays;
    std::vector<uint32_t> type_of;  // The types of the tensors and the scalars.
    std::vector<uint32_t> alias_of;
    std::vector<uint32_t> scalar_rows;
    std::vector<std::pair<uint32_t, std::string>> reported;  // With their rows.
  };

  // Fills `names`. Throws kLimit if a name or a file would be too long.
  OrbaxTree(Spec spec, Names& names);

  const Tree& tree() const { return spec_.tree; }

  // The path of the nth tensor as formatPath in lib/tree/table.ts spells it, if there are so many.
  std::optional<std::string> PathOf(size_t nth) const;

  // The files that follow from the structure alone. Their text is made when they are written.
  static std::vector<Document> DocumentsOf(const std::shared_ptr<const OrbaxTree>& tree);

 private:
  struct Leaf;

  const Type& TypeOf(size_t row) const { return spec_.types[spec_.tree.type_of[row]]; }
  size_t ContentOf(size_t row) const;
  void SpellKeys(bool escapes_dots);
  void SpellOddKeys(size_t container, bool escapes_dots, std::map<size_t, std::string>& spelt);
  bool HoldsString(size_t row);
  bool HasEqualNames() const;
  void Name(Names& names);
  void ForEachLeaf(const auto& visit) const;
  void PutEntry(const Leaf& leaf, const auto& put) const;
  void PutSharding(const Leaf& leaf, const auto& put) const;
  std::string Description() const;
  std::string Shardings() const;

  Spec spec_;
  TextList spelt_;                        // Each row's key as Orbax gets it.
  std::vector<uint32_t> strings_before_;  // How many rows before each row are or mean strings.
  size_t description_bytes_ = 0;
  size_t shardings_bytes_ = 0;
};

}  // namespace tensorkeep
