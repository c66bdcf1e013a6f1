// One XLA FFI handler for every operation, on each kind of device. Its attributes are `operation` (its name),
// the layout of each argument's buffers, the schema's attributes and the options, all by name.
#pragma once

#include "core/tensor.h"

namespace ridgeline {

void* xla_handler(DeviceKind kind);

}  // namespace ridgeline
