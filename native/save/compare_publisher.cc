#include "save/publisher.h"

namespace tensorkeep {
namespace {

class ComparePublisher : public Publisher {
 public:
  explicit ComparePublisher(const Save& save) : items_(save.items) {}

  Stages Open() override { return {}; }
  Stages Close() override {
    return {Do([this] {
      for (const auto& item : items_) item->CompareReplicas();
    })};
  }
  Stages Commit() override { return {}; }
  Stages End(const std::optional<Error>& /*failure*/) override {
    return {Do([this] { items_.clear(); })};
  }

 private:
  std::vector<std::unique_ptr<ItemSave>>& items_;
};

}  // namespace

std::unique_ptr<Publisher> NewComparePublisher(const Publisher::Save& save) {
  return std::make_unique<ComparePublisher>(save);
}

}  // namespace tensorkeep
