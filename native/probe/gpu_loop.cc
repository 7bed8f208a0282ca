#include "probe/gpu_loop.h"

#include <algorithm>

#include "system/library.h"

namespace tensorkeep::probe {

using cuda::Api;

GpuLoop::GpuLoop(int ordinal, size_t state_bytes)
    : context_(std::make_shared<cuda::Context>(ordinal)),
      state_bytes_(state_bytes),
      // bench/peers/gpu_peer.py works on as much.
      work_bytes_(std::min<size_t>(state_bytes, 512 * kMiB)),
      stream_(cuda::NewStream(*context_)),
      state_(Allocate(state_bytes)),
      work_(Allocate(2 * work_bytes_)),
      host_(state_bytes) {
  if (host_.bytes().empty()) throw std::bad_alloc();
  context_->Call("pin memory", &Api::MemHostRegister, host_.bytes().data(), state_bytes, 0U);
  registration_.reset(host_.bytes().data(), [this](void* pages) {
    context_->Try(&Api::StreamSynchronize, stream());
    context_->Try(&Api::MemHostUnregister, pages);
  });
}

std::shared_ptr<cuda::Pointer> GpuLoop::Allocate(size_t size) const {
  auto pointer = std::make_unique<cuda::Pointer>();
  context_->Call(Concat("allocate ", size, " bytes"), &Api::MemAlloc, pointer.get(), size);
  return {pointer.release(), [context = context_](const cuda::Pointer* made) {
            context->Try(&Api::MemFree, *std::unique_ptr<const cuda::Pointer>(made));
          }};
}

bool GpuLoop::DriverIsTestDouble() {
  return FindSymbol(cuda::Driver::Get().library, "doubleTakeViolations") != nullptr;
}

void GpuLoop::Operate() {
  context_->Call("copy memory", &Api::MemcpyAsync, *work_, *work_ + work_bytes_, work_bytes_,
                 stream());
  CopyToHost(*work_, 4);
}

void GpuLoop::StartClearing() {
  context_->Call("clear memory", &Api::MemsetD8Async, state(), uint8_t{0}, state_bytes_, stream());
}

void GpuLoop::CopyToPinned() { CopyToHost(state(), state_bytes_); }

void GpuLoop::CopyToHost(cuda::Pointer from, size_t size) {
  context_->Call("copy to the host", &Api::MemcpyDtoHAsync, host_.bytes().data(), from, size,
                 stream());
  context_->Call("finish its copies", &Api::StreamSynchronize, stream());
}

}  // namespace tensorkeep::probe
