#pragma once

#include <cstdint>

#include "../more_api.h"

// A test double of the CUDA driver, built as libcuda.so.1. It has four devices of 256 MiB, whose
// pointers the host cannot read, and a thread that does what streams were given some time later.
// It refuses whatever cuda.h forbids or leaves undefined, and keeps a note of that. These functions
// are its own.
namespace tensorkeep::cuda {
#pragma GCC visibility push(default)
extern "C" {

// Copies the notes since the last call, and returns their length.
size_t doubleTakeViolations(char* text, size_t room);

// How often a function was called, by its symbol, or: copiesDone, pageableCopies, deviceBytes,
// registeredBytes or openContexts.
int64_t doubleCount(const char* name);

// A function fails `times` times with `result`, once it has been called `after` more times.
void doubleFail(const char* symbol, int64_t after, int64_t times, Result result);

// Only so many more copies to or from the host are done, or with a negative count, all.
void doubleAllowCopies(int64_t count);

// These act on a stream of the current context. A kernel that takes `ms`, or with a negative time,
// lasts until doubleEndKernels.
Result doubleLaunchKernel(StreamHandle stream, int64_t ms);
Result doubleSetCapturing(StreamHandle stream, int capturing);
void doubleEndKernels();

// As after a kernel's wild access: nothing more is done on the device, until it is closed.
void doubleFault(int ordinal);
}
#pragma GCC visibility pop
}  // namespace tensorkeep::cuda
