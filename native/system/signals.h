#pragma once

#include <cstdint>

// Counts signals as they arrive, for a thread that cannot wait for its event loop to hear of them.
// Thread-safe.
namespace tensorkeep {

// Calls may nest. With `forward`, the handler that was there before is called too.
void StartCountingSignal(int number, bool forward);
void StopCountingSignal(int number, bool forward);  // With the arguments of the start.

uint32_t SignalCount(int number);

}  // namespace tensorkeep
