// Sizes a schedule from capacities alone, and finds its parts room in the workspace.
#pragma once

#include <string>

#include "base/workspace.h"
#include "ops/attention/schedule/schedule.h"

namespace softfuse {

// What a back end's kernel brings.
struct KernelShape {
  // Of any tile.
  int most_blocks(const AttentionProblem& problem) const {
    const int keys = problem.batch.keys.longest();
    if (!problem.mask.needs_lists()) return count_blocks({0, keys}, block_keys);
    const KeyListShape shape{block_keys / block_parts, key_alignment};
    return ceil_div(shape.most_blocks(problem.mask, tile_rows, keys), block_parts);
  }

  int workers;
  int tile_rows;
  int max_tile_heads;  // A power of two that divides the rows
  int block_keys;
  int partial_columns;
  int key_alignment = 1;  // A power of two. Blocks start at its multiples, even before a window.
  int partial_parts = 1;
  bool needs_counter = true;       // In the workspace, to hand out tiles
  int segment_blocks = INT32_MAX;  // The most between two flushes of the accumulators
  // For lists in the workspace. The CPU keeps its own, and holds 0.
  int tiles_in_hand = 0;
  int block_parts = 1;
  bool may_schedule_statically = false;  // A brief dense call, with no counter
  bool keeps_heads_together = false;     // A head's tiles follow each other, however uneven.
};

class ScheduleLayout : public Schedule {
 public:
  // `extra_partial_rows` are the back end's own, and follow those of the splits. Throws if there
  // are too many tiles to number, or the splits that the caller asks for need too much memory.
  ScheduleLayout(const AttentionProblem& problem, const KernelShape& kernel_shape,
                 int extra_partial_rows, Workspace& workspace);

  std::string describe(const AttentionProblem& problem) const;
};

}  // namespace softfuse
