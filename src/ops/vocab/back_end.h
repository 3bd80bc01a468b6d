// All that a device provides for the vocabulary: four GEMMs, a sort, and a way to run auxiliary
// kernels.
#pragma once

#include <string>
#include <variant>

#include "base/hardware.h"
#include "ops/vocab/aux_kernels/combine.h"
#include "ops/vocab/aux_kernels/convert.h"
#include "ops/vocab/aux_kernels/divergence.h"
#include "ops/vocab/aux_kernels/early.h"
#include "ops/vocab/aux_kernels/gradients.h"
#include "ops/vocab/aux_kernels/ids.h"
#include "ops/vocab/aux_kernels/operands.h"
#include "ops/vocab/aux_kernels/order.h"
#include "ops/vocab/aux_kernels/results.h"
#include "ops/vocab/plan.h"

namespace softfuse::vocab {

// base/team.h says what these are.
using AuxKernel =
    std::variant<ClearWords, CountTokens, ListTokens, OpenTokens, RateVocab, RatePositions,
                 InvertOrder, PackRows, PackColumnData, SumColumns, RoundSums, RoundColumnSums,
                 ClearRows, CombineTiles, WriteResults, ReduceLoss, BoundGradients, OpenBackward,
                 WriteRowGradients, FixUpTargets, ScoreIds, ChooseTargets, WriteLogProbs,
                 SumIdGradients, FixUpIds, OpenTokenPairs, OpenComparisons, CompareLogits,
                 SumDivergences, ConvertKept, HoldSums, ScaleHeldRows>;

using Gemm = std::variant<ForwardGemm, StoringGemm, BackwardGemm, GradientGemm>;

// Work takes effect in the order of the calls, and may be queued.
class BackEnd {
 public:
  virtual ~BackEnd() = default;

  virtual Abilities abilities(const Problem& problem) const = 0;
  virtual std::string kernel_name(const Problem& problem) const = 0;

  // An item reads about `item_values` values.
  virtual void run(const AuxKernel& kernel, int64_t items, int item_values) const = 0;
  // A GEMM `is_beside_previous` if it needs nothing of the one before it.
  virtual void multiply(const Gemm& gemm, Control* control, bool is_beside_previous) const = 0;
  virtual void sort(const Sorting& sorting) const = 0;
};

// The two passes, on any back end.
void run_forward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                 const Results& results);
void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients);

}  // namespace softfuse::vocab
