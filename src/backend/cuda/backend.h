#pragma once

#include "backend/backend.h"

namespace ridgeline::gpu {

const Backend& backend();

}  // namespace ridgeline::gpu
