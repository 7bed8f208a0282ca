#pragma once

#include <memory>

#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// A lock on a store: an object that a thread rewrites for as long as this lives. One that is
// destroyed without Release lapses, as that of a dead process does. Thread-safe.
class Lease : public FileLock {
 public:
  // Null if someone else has it. Telling that from a dead holder takes until the holder's next
  // renewal, or until its lease has lapsed.
  static std::unique_ptr<Lease> TryToTake(ObjectStore& store, const std::string& url);

  // Waits as TryToTake does to tell a live holder from a dead one, and changes nothing.
  static bool IsHeld(ObjectStore& store, const std::string& url);

  // For a URL that nobody else will use.
  static std::unique_ptr<Lease> Create(ObjectStore& store, const std::string& url);

  ~Lease() override;  // Never blocks.

  bool enforced() const override { return true; }
  void Confirm() override;
  void Release() override;

  // Ends the renewals, and waits for one that is under way.
  void Stop();

 private:
  struct Holder;

  explicit Lease(std::shared_ptr<Holder> holder);

  const std::shared_ptr<Holder> holder_;
};

}  // namespace tensorkeep
