// Which grouped GEMMs the tensor-core kernels take, and what the plan assumes of their groups.
#pragma once

#include "backend/cuda/plan/gemm/hopper_config.h"
#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {

// Whether every count fits a GroupedScheduler, whatever the indices hold.
bool fits_grouped_scheduler(const GemmProblem& problem);

// Whether the grouped kernels take these operands. B must be read in place: staging it would take time and
// memory for every group, even one with no rows.
bool suits_groups(const GemmProblem& problem, const Arithmetic& arithmetic);

// Fills in the shape's guess at the groups. Their sizes are on the device, so the rows are taken to be spread
// evenly.
void assume_groups(const GemmProblem& problem, GemmShape& shape);

RowSource row_source(const GemmProblem& problem, const GemmShape& shape);

// GroupedScheduler's `large_rows`, above which it runs large groups beside small ones. That pays where a
// group may be bound by either memory or arithmetic, and elsewhere would only spread the tiles in flight over
// more of L2.
int large_group_rows(const GemmShape& shape);

}  // namespace ridgeline
