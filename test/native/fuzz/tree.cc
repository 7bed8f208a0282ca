// The input is read as a tree file. A tree that is accepted must be well nested.
#include <cstdlib>

#include "base/bytes.h"
#include "base/error.h"
#include "format/tree_file.h"

namespace tensorkeep {
namespace {

void CheckNesting(const Tree& tree) {
  if (tree.size() == 0 || tree.ends[0] != tree.size()) std::abort();
  for (size_t row = 0; row < tree.size(); ++row) {
    if (tree.ends[row] <= row || tree.ends[row] > tree.size()) std::abort();
    if (tree.TypeOf(row).tag == Tree::Tag::kRef && tree.ends.at(tree.indices[row]) > row)
      std::abort();
  }
}

}  // namespace
}  // namespace tensorkeep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorkeep;
  Numbering names;
  const auto find = [&](std::string_view name) { return StoredLeaf{names.NumberOf(name), 0}; };
  try {
    const TreeFile file = DecodeTreeFile(AsText({data, size}), find);
    CheckNesting(file.tree.tree);
    CheckNesting(file.metadata.tree);
  } catch (const Error&) {
    // Refusing is the right answer to most inputs.
  }
  return 0;
}
