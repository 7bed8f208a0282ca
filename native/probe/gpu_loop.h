#pragma once

#include "device/cuda/context.h"
#include "system/pages.h"

namespace tensorkeep::probe {

// Stands for a framework in the benchmark: it has a state on a GPU, and a stream that works on
// that. It uses the driver directly, and nothing of the engine.
class GpuLoop {
 public:
  GpuLoop(int ordinal, size_t state_bytes);

  cuda::Pointer state() const { return *state_; }
  cuda::StreamHandle stream() const { return stream_.get(); }
  static bool DriverIsTestDouble();

  // One operation of a training step: some work on the GPU's memory, and then a wait for four bytes
  // of its result, as for a loss.
  void Operate();

  // Gives the stream a write to all of the state, and does not wait for it.
  void StartClearing();

  // The plain copy of the state to pinned memory.
  void CopyToPinned();

 private:
  std::shared_ptr<cuda::Pointer> Allocate(size_t size) const;
  void CopyToHost(cuda::Pointer from, size_t size);

  const std::shared_ptr<const cuda::Context> context_;
  const size_t state_bytes_;
  const size_t work_bytes_;
  const cuda::Stream stream_;
  const std::shared_ptr<cuda::Pointer> state_;
  const std::shared_ptr<cuda::Pointer> work_;
  const Pages host_;
  std::shared_ptr<void> registration_;
};

}  // namespace tensorkeep::probe
