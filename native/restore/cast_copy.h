#pragma once

#include "codec/cast.h"
#include "device/device.h"

// Strided copies that cast on the way. Their regions count elements, not bytes.
namespace tensorkeep {

void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, uint8_t* to);

// Memory that the host cannot address is filled through a small buffer.
void CastRegion(const Cast& cast, const Region& elements, const uint8_t* from, Memory& to);

}  // namespace tensorkeep
