// One XLA FFI handler for every operation on the CPU. Its attributes are `operation` (an index), `present` (a
// bit for each input that is passed), the schema's attributes by name, and `num_threads`.
#pragma once

namespace ridgeline {

void* xla_cpu_handler();

}  // namespace ridgeline
