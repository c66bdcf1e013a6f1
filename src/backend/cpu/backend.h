// The CPU back end.
#pragma once

#include "backend/backend.h"

namespace ridgeline::cpu {

const Backend& backend();

}  // namespace ridgeline::cpu
