// The entry point of the CUDA back end.
#pragma once

#include "backend/backend.h"

namespace ridgeline::gpu {

const Backend& backend();

}  // namespace ridgeline::gpu
