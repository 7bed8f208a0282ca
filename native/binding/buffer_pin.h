#pragma once

#include <napi.h>

#include <memory>

namespace tensorkeep::binding {

// Keeps a buffer's memory allocated, also after the buffer is transferred or detached. A Node-API
// reference cannot do that: it holds the JavaScript object, and a transfer moves the memory out of
// it. Nothing protects against a resizable buffer that shrinks. Release it on the JavaScript
// thread.
using BufferPin = std::shared_ptr<void>;

// False in a runtime that does not offer what PinBuffer needs.
bool CanPinBuffers();

// `buffer` is an ArrayBuffer or a SharedArrayBuffer. Empty if CanPinBuffers() is false.
BufferPin PinBuffer(napi_value buffer);

}  // namespace tensorkeep::binding
