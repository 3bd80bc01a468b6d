// Attention on the CPU: threads take tiles from the same schedule as a GPU's blocks.
#pragma once

#include <cstddef>

#include "attention/problem.h"
#include "cpu/isa.h"
#include "math/tile_order.h"
#include "softfuse/context.h"

namespace softfuse::cpu {

class ForwardPlan {
 public:
  // The problem must outlive the plan.
  explicit ForwardPlan(const AttentionProblem& problem, Isa isa = best_isa());

  // Scratch depends on the number of threads, so it comes from the heap.
  static size_t workspace_bytes() { return 0; }
  Explanation explain() const;
  void run(const AttentionResults& results, const Context& context) const;

 private:
  const AttentionProblem& problem_;
  Isa isa_;
  TileShape shape_;
};

}  // namespace softfuse::cpu
