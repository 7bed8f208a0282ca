#pragma once

#include <memory>

#include "storage/file_system.h"
#include "storage/object_store.h"

namespace tensorkeep {

// A LeaseRecord is where a lease is kept: an object on a store, or a file. Thread-safe.
class LeaseRecord {
 public:
  static std::shared_ptr<LeaseRecord> In(ObjectStore& store, std::string url);
  // A record in a file, for a file system without locks.
  static std::shared_ptr<LeaseRecord> On(FileSystem& disk, std::string path);

  virtual ~LeaseRecord() = default;

  virtual const std::string& path() const = 0;
  virtual std::chrono::milliseconds term() const = 0;

  // The `writer` is the holder, or "". The `age` is how long that has been silent, at least.
  virtual std::optional<ObjectInfo> Read() = 0;

  // Writes a new ETag, if the record has `if_etag`; or with "", if there is no record.
  virtual bool Write(const std::string& writer, const std::string& if_etag) = 0;

  // Makes room again for a record that has gone with its directory. False if that ends the lease.
  virtual bool Restore() { return false; }
};

// A Lease is a lock whose record a thread rewrites for as long as this lives. One that is destroyed
// without Release lapses, as that of a dead process does. No two clocks are compared. Thread-safe.
class Lease : public FileLock {
 public:
  // Null if someone else has it. Telling that from a dead holder takes until the holder's next
  // renewal, or until its lease has lapsed.
  static std::unique_ptr<Lease> TryToTake(std::shared_ptr<LeaseRecord> record);

  // Waits as TryToTake does to tell a live holder from a dead one, and changes nothing.
  static bool IsHeld(LeaseRecord& record);

  // Takes a lease at a URL that nobody else will use.
  static std::unique_ptr<Lease> Create(ObjectStore& store, const std::string& url);

  ~Lease() override;  // Never blocks.

  bool enforced() const override { return false; }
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
