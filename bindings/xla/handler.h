// One XLA FFI handler for every operation, on each kind of device. Its attributes are `operation` (its name),
// the layout of each argument's buffers, the schema's attributes and the options, all by name.
#pragma once

#include <array>

namespace ridgeline {

// For the CPU, for a GPU, and for a GPU with a workspace as the last result, which XLA may record and replay.
std::array<void*, 3> xla_handlers();

}  // namespace ridgeline
