// Which grouped products the Hopper kernel takes, and what the plan assumes of their groups.
#pragma once

#include "backend/cuda/plan/gemm/hopper_config.h"
#include "backend/cuda/plan/gemm/staging.h"

namespace ridgeline {

// Whether every count fits a GroupedScheduler, whatever the indices hold.
bool fits_grouped_scheduler(const GemmProblem& problem);

// B must be read where it lies: a copy would take time and memory for every group, with rows or without.
bool suits_groups(const GemmProblem& problem, const Arithmetic& arithmetic);

// For a problem with `out_scales`.
bool suits_quantizing_tile(const GemmProblem& problem, const Arithmetic& arithmetic);

// The sizes are on the device, so the rows are taken to be spread evenly.
void assume_groups(const GemmProblem& problem, GemmShape& shape);

RowSource row_source(const GemmProblem& problem, const GemmShape& shape);

// As GroupedScheduler takes it. Mixing pays where a group may be bound by either memory or arithmetic, and
// elsewhere would only spread the tiles in flight over more of L2.
int large_group_rows(const GemmShape& shape);

}  // namespace ridgeline
