// Sizes a schedule from capacities alone, and finds its parts room in the workspace.
#pragma once

#include <cstddef>
#include <string>

#include "base/workspace.h"
#include "ops/attention/problem.h"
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

class ScheduleLayout {
 public:
  // `extra_partial_rows` are the back end's own, and follow those of the splits. Throws if there
  // are too many tiles to number, or the splits that the caller asks for need too much memory.
  ScheduleLayout(const AttentionProblem& problem, const KernelShape& kernel_shape,
                 int extra_partial_rows, WorkspaceLayout& workspace);

  // Without its pointers.
  const Schedule* operator->() const { return &schedule_; }
  // Whether work indices are fetched from the plan's counter.
  bool is_dynamic() const { return is_dynamic_; }
  int entry_limit() const { return entry_limit_; }
  // Whether split rows must be combined after the tiles.
  bool needs_combine() const { return schedule_.split_row_limit > 0; }
  std::string describe(const AttentionProblem& problem) const;

  Schedule place_in(std::byte* workspace) const;

 private:
  Schedule schedule_;
  bool is_dynamic_;
  int entry_limit_ = 0;
  size_t plan_offset_ = 0;
  size_t entries_offset_ = 0;
  size_t split_queries_offset_ = 0;
  size_t states_offset_ = 0;
  size_t accum_offset_ = 0;
};

}  // namespace softfuse
