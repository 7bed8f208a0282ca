#pragma once

#include <mutex>

#include "device/device.h"

namespace tensorkeep {

// Memory of the host's that a save is promised when it starts, and is given later: GPU buffers,
// once they are mapped. It must stay valid until the save has ended. Thread-safe.
class LateMemory {
 public:
  // One more piece. Nothing may read it until Await's fence has been told.
  std::shared_ptr<Memory> Expect(size_t size);

  // The first of these two decides. `pieces` are in the order in which they were expected.
  void Supply(std::span<const Bytes> pieces);
  void Fail(const Error& error);

  // At most once.
  void Await(const Fence& fence);

 private:
  class Piece;

  void Decide(std::optional<Error> error, std::unique_lock<std::mutex> lock);

  std::mutex mutex_;  // Guards all below.
  std::vector<std::shared_ptr<Piece>> pieces_;
  bool decided_ = false;
  std::optional<Error> error_;
  Fence fence_;
};

}  // namespace tensorkeep
