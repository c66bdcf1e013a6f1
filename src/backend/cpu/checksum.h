// Tells whether host memory has changed, at the speed at which it can be read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ridgeline::cpu {

// A change to one eight-byte word always changes it, and any other change does but for a chance of 2^-64.
uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace ridgeline::cpu
