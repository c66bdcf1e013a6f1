#pragma once

#include "plan/backend.h"

namespace ridgeline::gpu {

const Backend& backend();

}  // namespace ridgeline::gpu
