// Sizes a schedule from capacities alone, and finds its parts room in the workspace.
#pragma once

#include <string>

#include "base/workspace.h"
#include "ops/attention/schedule/schedule.h"

namespace softfuse {

// What a back end's kernel brings.
struct KernelShape {
  int workers;
  int tile_rows;
  int max_tile_heads;  // A power of two that divides the rows
  int block_keys;
  int partial_columns;
  int key_alignment = 1;  // A power of two. Blocks start at its multiples, even before a window.
  int partial_parts = 1;
  bool needs_counter = true;  // In the workspace, to hand out tiles
};

class ScheduleLayout : public Schedule {
 public:
  // `extra_partial_rows` are the back end's own, and follow those of the splits. Throws if there
  // are too many tiles to number, or the splits that the caller asks for need too much memory.
  ScheduleLayout(const AttentionProblem& problem, const KernelShape& kernel_shape,
                 int extra_partial_rows, Workspace& workspace);

  std::string describe(const AttentionProblem& problem) const;

  int entry_limit = 0;
};

}  // namespace softfuse
