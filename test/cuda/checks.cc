#include "../native/data.h"
#include "gpu_rig.h"
#include "scheduler/arena.h"

namespace tensorkeep::cuda {
namespace {

Region Whole(size_t size) { return {.run_bytes = size}; }

// Noise is slow to make, and a prime period still shows every misplaced byte.
Data Pattern(size_t size, uint64_t seed) {
  const Data noise = Noise(100'003, seed);
  Data data(size);
  for (size_t at = 0; at < size; at += noise.size())
    std::memcpy(&data[at], noise.data(), std::min(noise.size(), size - at));
  return data;
}

Data ContentsOf(const Memory& memory) {
  Data found(memory.size(), 1);
  memory.CopyToHost(Whole(found.size()), found.data());
  return found;
}

// Copies what two boxes share to the host and back, and compares with the CPU's copy.
void CopyBothWays(Device& device, const Box& on_device, const Box& on_host, uint8_t* host) {
  const std::shared_ptr<Memory> memory = device.Allocate(on_device.Elements(), MemoryKind::kDevice);
  Data there = Pattern(on_device.Elements(), 1);
  Data here = Pattern(on_host.Elements(), 2);
  memory->CopyFromHost(Whole(there.size()), there.data());
  std::memcpy(host, here.data(), here.size());

  const Region down = Overlap(on_device, on_host, 1).value();
  RunOnDevices({{&device, [&] { memory->StartCopyToHost(down, host); }}});
  CopyRegion(down, there.data(), here.data());
  Expect(std::memcmp(host, here.data(), here.size()) == 0, "the device's bytes on the host");

  here = Pattern(here.size(), 3);
  std::memcpy(host, here.data(), here.size());
  const Region up = Overlap(on_host, on_device, 1).value();
  RunOnDevices({{&device, [&] { memory->StartCopyFromHost(up, host); }}});
  CopyRegion(up, here.data(), there.data());
  Expect(ContentsOf(*memory) == there, "the host's bytes on the device");
}

void CopySlices(Device& device, const std::function<uint8_t*(size_t size)>& host_memory) {
  std::vector<std::pair<Box, Box>> cases = {
      {{{0}, {5 * kMiB + 3}}, {{7}, {5 * kMiB}}},  // One run, longer than a pooled buffer.
      {{{0, 0}, {3, 3 * kMiB}}, {{1, 5}, {2, 2 * kMiB + 1}}},  // Such runs, far apart.
      {{{0, 0}, {3000, 1500}}, {{0, 100}, {3000, 1999}}},      // More rows than one buffer holds.
      {{{0, 0}, {5000, 3}}, {{0, 1}, {5000, 1}}},              // A column of single bytes.
  };
  std::mt19937 random(1);
  for (size_t i = 0; i < 40; ++i) {
    auto& [a, b] = cases.emplace_back();
    for (size_t axis = 0; axis < i % 5; ++axis) {
      const bool whole = random() % 3 == 0;
      for (Box* box : {&a, &b}) {
        box->start.push_back(whole ? 0 : random() % 3);
        box->shape.push_back(whole ? 6 : 3 + random() % 7);
      }
    }
  }
  for (const auto& [on_device, on_host] : cases)
    CopyBothWays(device, on_device, on_host, host_memory(on_host.Elements()));
}

void CheckPageable(int ordinal) {
  CudaDevice device(ordinal, nullptr);
  Data host(8 * kMiB);
  CopySlices(device, [&](size_t) { return host.data(); });
}

void CheckStaging(int ordinal) {
  CudaDevice device(ordinal, nullptr);
  Arena arena(2 * LockedPages::kBlock);
  const MutableBytes host = arena.TryTake(arena.capacity()).value();
  CopySlices(device, [&](size_t size) { return &host[LockedPages::kBlock - size / 3]; });
}

void CheckKinds(int ordinal) {
  CudaDevice device(ordinal, nullptr);
  for (const size_t size : {size_t{1}, kMiB + 1}) {
    const std::shared_ptr<Memory> own = device.Allocate(size, MemoryKind::kDevice);
    Expect(ContentsOf(*own) == Data(size), "new memory to be zeros");
    const std::shared_ptr<Memory> pinned = device.Allocate(size, MemoryKind::kPinnedHost);
    Expect(pinned->kind() == MemoryKind::kPinnedHost, "the driver to pin memory");
    const Data data = Pattern(size, 1);
    std::ranges::copy(data, pinned->address());
    own->CopyFromHost(Whole(size), pinned->address());
    Expect(ContentsOf(*own) == data, "the pinned bytes on the device");
  }
  Expect(device.Allocate(0, MemoryKind::kDevice)->size() == 0, "an empty allocation");
  Expect(CodeOf([&] { device.Allocate(kGiB * kMiB, MemoryKind::kDevice); }) == Code::kLimit,
         "a petabyte to be refused");
  Expect(device.usage(MemoryKind::kDevice).used == 0, "nothing to be counted as in use");
  ContextHandle current = nullptr;
  Succeed(More().CtxGetCurrent(&current));
  Expect(current == nullptr, "no context to be left current");
}

void CheckProducers(int ordinal) {
  GpuRig rig(ordinal);
  constexpr size_t kSize = 8 * kMiB;
  Pointer pointer = 0;
  StreamHandle own = nullptr;
  Succeed(rig.api.MemAlloc(&pointer, kSize));
  Succeed(rig.api.StreamCreate(&own, kStreamNonBlocking));
  uint8_t value = 0;
  for (const StreamHandle stream : {own, StreamHandle{}, std::bit_cast<StreamHandle>(size_t{2})}) {
    const std::shared_ptr<Memory> memory = rig.device.Wrap({pointer + 16, kSize - 16, stream});
    for (size_t i = 0; i < 50; ++i) Succeed(rig.api.MemsetD8Async(pointer, ++value, kSize, stream));
    Producers followed;
    memory->FollowProducer(followed);
    Expect(ContentsOf(*memory) == Data(memory->size(), value), "the stream's last write");
  }
  Succeed(rig.api.StreamDestroy(own));
  Succeed(rig.api.MemFree(pointer));
}

void CheckBadPointers(int ordinal) {
  GpuRig rig(ordinal);
  const auto expect_refusal = [](const char* what, const std::function<void()>& use) {
    Expect(CodeOf(use) == Code::kInvalidArgument, Concat("a refusal of ", what));
  };
  Pointer pointer = 0;
  Succeed(rig.api.MemAlloc(&pointer, 4 * kMiB));
  const Data host(16);
  expect_refusal("null", [&] { rig.device.Wrap({0, 16}); });
  expect_refusal("the host's memory", [&] { rig.device.Wrap({Pointer(host.data()), 16}); });
  expect_refusal("too little", [&] { rig.device.Wrap({pointer + 1, 4 * kMiB}); });
  if (Driver::Get().device_count > 1) {
    CudaDevice other(ordinal == 0 ? 1 : 0, nullptr);
    expect_refusal("another device's memory", [&] { other.Wrap({pointer, 16}); });
  }
  const std::shared_ptr<Memory> memory = rig.device.Wrap({pointer, 4 * kMiB});
  Producers followed;
  Succeed(rig.api.MemFree(pointer));
  expect_refusal("freed memory", [&] { memory->FollowProducer(followed); });
  Succeed(rig.api.MemAlloc(&pointer, 4 * kMiB));
  expect_refusal("memory that is in use again", [&] { memory->FollowProducer(followed); });
  Succeed(rig.api.MemFree(pointer));
}

constexpr Check kChecks[] = {
    {"memory is cleared, pinned, counted and limited", CheckKinds},
    {"slices of any rank go to and from pageable memory", CheckPageable},
    {"slices of any rank go to and from staging, across two registrations", CheckStaging},
    {"copies wait for a created, the legacy and the per-thread stream", CheckProducers},
    {"pointers that are invalid, short, freed or of another device are refused", CheckBadPointers},
};

}  // namespace

std::span<const Check> Checks() { return kChecks; }

}  // namespace tensorkeep::cuda
