// The test double's memory and copies.
#include <sys/mman.h>

#include <cstring>

#include "machine.h"

namespace tensorkeep::cuda {
using namespace test_double;
namespace {

// One side of a copy, resolved to where its bytes really are.
uint8_t* Resolve(Call& call, const Copy2D& copy, const Copy2D::Side& side, Operation& operation) {
  Machine& machine = call.machine;
  const size_t span = (copy.height - 1) * side.pitch + copy.width;
  if (side.type == MemoryType::kDevice) {
    const auto found = FindRange(machine.allocations, side.device);
    call.Require(found != machine.allocations.end(), kInvalidValue, "a pointer is not allocated");
    auto& [start, range] = *found;
    call.Require(range.context == &call.context(), kInvalidContext, "memory of another context");
    call.Require(side.device - start + span <= range.size, kInvalidValue, "past an allocation");
    operation.uses.push_back(start);
    return &range.bytes[side.device - start];
  }
  const auto address = reinterpret_cast<uintptr_t>(side.host);
  if (const auto found = FindRange(machine.registrations, address, span);
      found != machine.registrations.end()) {
    const auto& [start, range] = *found;
    call.Require(start <= address && address - start + span <= range.size, kInvalidValue,
                 "the host's side is only partly within one registration");
    call.Require(range.portable || range.context == &call.context(), kInvalidContext,
                 "the host's side is pinned for another context");
    operation.uses.push_back(start);
  }
  return static_cast<uint8_t*>(const_cast<void*>(side.host));
}

Mark StartCopy(Call& call, const Copy2D& copy, StreamHandle stream) {
  call.Require(copy.width > 0 && copy.height > 0, kInvalidValue, "there is nothing to copy");
  Operation operation{.is_copy = copy.from.type != copy.to.type};
  const uint8_t* const from = Resolve(call, copy, copy.from, operation);
  uint8_t* const to = Resolve(call, copy, copy.to, operation);
  operation.run = [copy, from, to] {
    for (size_t row = 0; row < copy.height; ++row)
      std::memcpy(to + row * copy.to.pitch, from + row * copy.from.pitch, copy.width);
  };
  const bool pageable = operation.uses.size() < 2;
  Mark end = call.Queue(call.OwnStream(stream), std::move(operation));
  if (pageable) {
    ++call.machine.counts["pageableCopies"];
    call.WaitFor(end);
  }
  return end;
}

Copy2D::Side OnHost(const void* host) { return {.type = MemoryType::kHost, .host = host}; }
Copy2D::Side OnDevice(Pointer device) { return {.type = MemoryType::kDevice, .device = device}; }

// With unified addressing, the driver knows where a pointer leads.
Copy2D::Side SideOf(Call& call, Pointer pointer) {
  const bool on_device =
      FindRange(call.machine.allocations, pointer) != call.machine.allocations.end();
  return on_device ? OnDevice(pointer) : OnHost(reinterpret_cast<void*>(pointer));
}

void Register(Call& call, void* host, size_t size, bool portable) {
  Ranges& registrations = call.machine.registrations;
  const auto start = reinterpret_cast<uintptr_t>(host);
  call.Require(size > 0, kInvalidValue, "the size is 0");
  call.Require(FindRange(registrations, start, size) == registrations.end(), kAlreadyRegistered,
               "it is registered already");
  if (call.context().faulted) return;
  registrations[start] = {size, &call.context(), portable};
  call.machine.counts["registeredBytes"] += static_cast<int64_t>(size);
}

size_t Unregister(Call& call, void* host) {
  const auto start = reinterpret_cast<uintptr_t>(host);
  call.Require(call.machine.registrations.contains(start), kNotRegistered, "it is not registered");
  call.Require(!call.IsInUse(start), kInvalidValue, "a copy is still to use it");
  const size_t size = call.machine.registrations.extract(start).mapped().size;
  call.machine.counts["registeredBytes"] -= static_cast<int64_t>(size);
  call.Require(msync(host, size, MS_ASYNC) == 0, kInvalidValue, "it has been unmapped");
  return size;
}

void* Map(size_t size, int protection) {
  void* const start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw Result::kOutOfMemory;
  return start;
}

}  // namespace

DRIVER_FUNCTION cuMemAlloc_v2(Pointer* pointer, size_t size) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) {
    call.Require(size > 0, kInvalidValue, "the size is 0");
    if (call.context().faulted) return;
    if (size > kDeviceBytes - call.context().allocated) throw Result::kOutOfMemory;
    *pointer = reinterpret_cast<uintptr_t>(Map(size, PROT_NONE));
    Range& range = call.machine.allocations[*pointer];
    range = {size, &call.context(), false, ++call.machine.last_id,
             std::make_unique_for_overwrite<uint8_t[]>(size)};
    std::memset(range.bytes.get(), 0xcd, size);
    call.context().allocated += size;
    call.machine.counts["deviceBytes"] += static_cast<int64_t>(size);
  });
}

DRIVER_FUNCTION cuMemFree_v2(Pointer pointer) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) {
    Machine& machine = call.machine;
    call.Require(machine.allocations.contains(pointer), kInvalidValue, "it is not allocated");
    call.Require(machine.allocations[pointer].context == &call.context(), kInvalidContext,
                 "memory of another context");
    // It "may" wait for the device, so callers can count neither on that nor on the opposite.
    call.Require(!call.IsInUse(pointer), kInvalidValue, "a stream is still to use it");
    for (const auto& stream : std::vector(machine.streams)) {
      if (stream->context == &call.context()) call.WaitFor(call.Queue(stream, {}));
    }
    const size_t size = machine.allocations.extract(pointer).mapped().size;
    munmap(reinterpret_cast<void*>(pointer), size);
    call.context().allocated -= size;
    machine.counts["deviceBytes"] -= static_cast<int64_t>(size);
  });
}

DRIVER_FUNCTION cuMemGetInfo_v2(size_t* free, size_t* total) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    *free = kDeviceBytes - call.context().allocated;
    *total = kDeviceBytes;
  });
}

DRIVER_FUNCTION cuMemHostRegister_v2(void* host, size_t size, unsigned flags) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) {
    call.Require(msync(host, size, MS_ASYNC) == 0, kInvalidValue, "it is not whole mapped pages");
    Register(call, host, size, (flags & kRegisterPortable) != 0);
  });
}

DRIVER_FUNCTION cuMemHostUnregister(void* host) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) { Unregister(call, host); });
}

DRIVER_FUNCTION cuMemAllocHost_v2(void** host, size_t size) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) {
    Register(call, *host = Map(size, PROT_READ | PROT_WRITE), size, false);
  });
}

DRIVER_FUNCTION cuMemFreeHost(void* host) {
  return Call::Make(__func__, Call::kNoCapture,
                    [&](Call& call) { munmap(host, Unregister(call, host)); });
}

DRIVER_FUNCTION cuPointerGetAttributes(unsigned count, PointerAttribute* names, void** places,
                                       Pointer pointer) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    Machine& machine = call.machine;
    const bool on_device = FindRange(machine.allocations, pointer) != machine.allocations.end();
    Ranges& ranges = on_device ? machine.allocations : machine.registrations;
    const auto found = FindRange(ranges, pointer);
    for (unsigned i = 0; i < count; ++i) {
      const auto answer = [&]<typename T>(const auto& get, T unknown) {
        const T value = found == ranges.end() ? unknown : T(get(found->second));
        std::memcpy(places[i], &value, sizeof value);
      };
      switch (names[i]) {
        using enum PointerAttribute;
        case kContext:
          answer([](const Range& range) { return range.context; }, static_cast<void*>(nullptr));
          break;
        case kMemoryType:
          answer([&](const Range&) { return on_device ? 2 : 1; }, 0U);
          break;
        case kBufferId:
          answer([](const Range& range) { return range.id; }, 0ULL);
          break;
        case kDeviceOrdinal:
          answer([&](const Range& range) { return range.context - machine.contexts.data(); }, 0);
          break;
        case kRangeStart:
          answer([&](const Range&) { return found->first; }, Pointer{0});
          break;
        case kRangeSize:
          answer([](const Range& range) { return range.size; }, size_t{0});
          break;
      }
    }
  });
}

DRIVER_FUNCTION cuMemsetD8Async(Pointer pointer, unsigned char value, size_t size,
                                StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    Operation operation;
    uint8_t* const to = Resolve(call, {.width = size, .height = 1}, OnDevice(pointer), operation);
    operation.run = [=] { std::memset(to, value, size); };
    call.Queue(call.OwnStream(stream), std::move(operation));
  });
}

DRIVER_FUNCTION cuMemcpyDtoH_v2(void* to, Pointer from, size_t size) {
  return Call::Make(__func__, Call::kNoCapture, [&](Call& call) {
    call.WaitFor(StartCopy(call, {OnDevice(from), OnHost(to), size, 1}, nullptr));
  });
}

DRIVER_FUNCTION cuMemcpyDtoHAsync_v2(void* to, Pointer from, size_t size, StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    StartCopy(call, {OnDevice(from), OnHost(to), size, 1}, stream);
  });
}

DRIVER_FUNCTION cuMemcpyHtoDAsync_v2(Pointer to, const void* from, size_t size,
                                     StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    StartCopy(call, {OnHost(from), OnDevice(to), size, 1}, stream);
  });
}

DRIVER_FUNCTION cuMemcpyAsync(Pointer to, Pointer from, size_t size, StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    StartCopy(call, {SideOf(call, from), SideOf(call, to), size, 1}, stream);
  });
}

DRIVER_FUNCTION cuMemcpyBatchAsync_v2(Pointer* to, Pointer* from, size_t* sizes, size_t count,
                                      CopyAttributes* attributes, size_t* firsts,
                                      size_t attribute_count, StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    call.Require(reinterpret_cast<uintptr_t>(stream) > 1, kInvalidValue, "the legacy stream");
    call.Require(attribute_count == 1 && count > 0 && firsts[0] == 0 &&
                     attributes->source_order == CopyAttributes::SourceOrder::kStream,
                 kInvalidValue, "the double knows only one set of attributes, in stream order");
    // Backwards, since a batch promises no order.
    for (size_t i = count; i-- > 0;)
      StartCopy(call, {SideOf(call, from[i]), SideOf(call, to[i]), sizes[i], 1}, stream);
  });
}

DRIVER_FUNCTION cuMemcpy2DAsync_v2(const Copy2D* copy, StreamHandle stream) {
  return Call::Make(__func__, Call::kContext, [&](Call& call) {
    for (const Copy2D::Side& side : {copy->from, copy->to}) {
      call.Require(side.x == 0 && side.y == 0, kInvalidValue, "the double knows no offsets");
      call.Require(side.pitch >= copy->width && side.pitch <= kMaxPitch, kInvalidValue,
                   "a pitch is less than the width, or more than the device allows");
    }
    StartCopy(call, *copy, stream);
  });
}

}  // namespace tensorkeep::cuda
