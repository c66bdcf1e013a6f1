// Winograd's F(2x2, 3x3) convolution, as an input transform, 16 GEMMs and an output transform.
//
// F(4x4, 3x3) would multiply less, but needs fp32 filters that take eight times the memory of float16
// weights.
#pragma once

#include "backend/backend.h"
#include "backend/webgpu/launch/recorder.h"

namespace ridgeline::webgpu {

// They are [4, 4, filters, channels], in float16 if the weight is, and otherwise in float32.
TransformedFilters winograd_filters(Size filters, Size channels, Dtype dtype);

// Transforms the filters into the workspace, unless the problem already has them.
ConvProblem with_transformed_filters(Recorder& recorder, ConvProblem problem);

// How many rows of results keep the temporaries within their limit.
int64_t winograd_rows_at_once(const Recorder& recorder, const ConvProblem& problem);

void launch_winograd(Recorder& recorder, const ConvProblem& problem);

}  // namespace ridgeline::webgpu
