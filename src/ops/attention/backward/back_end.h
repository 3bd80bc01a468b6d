// All that a device provides for the backward pass: its tiles, and a way to run auxiliary kernels.
#pragma once

#include <variant>

#include "base/hardware.h"
#include "base/workspace.h"
#include "ops/attention/backward/aux_kernels/bias_and_sinks.h"
#include "ops/attention/backward/aux_kernels/rows.h"
#include "ops/attention/backward/aux_kernels/sequences.h"
#include "ops/attention/backward/aux_kernels/splits.h"

namespace softfuse::backward {

// The auxiliary kernels before and after the tiles, written once for every device (base/team.h).
using AuxKernel =
    std::variant<ClearRegions, CheckOffsets, ListSequences, MeasureValues, SummarizeSpans,
                 PrepareRows<>, PrepareRows<BFloat16>, PrepareRows<Float16>, PrepareRows<float>,
                 AddRowsToBias, RoundBias, SumSinkQueryBlocks, RoundSinks, SumSplits, ClearTokens>;

struct Memory : Workspace {
  size_t cleared_bytes = 0;  // Its first bytes start as zeros.
};

// Work takes effect in the order of the calls, and may be queued.
class BackEnd {
 public:
  virtual ~BackEnd() = default;

  // A power of two.
  virtual int block_rows() const = 0;
  virtual Scaling scaling() const { return {}; }
  // Once, before the rest, for the largest chunk. It may add to the cleared bytes, which end where
  // the used ones do, and are cleared again for each chunk.
  virtual void plan(const CommonParams& params, Memory& memory) = 0;
  // If it is more than 1, the tiles get a float32 dK and dV with that many heads for each KV head,
  // which the pass adds up.
  virtual int splits_to_add() const { return 1; }
  // The kernel and the reason. The registry adds the rest.
  virtual Explanation explain() const = 0;

  virtual void run(const AuxKernel& kernel, int64_t items) const = 0;
  // Of those that the tiles could not read, once before them.
  virtual void copy_operands() const {}
  // Writes dQ, dK and dV within the chunk's sequences, and adds to the bias's sums.
  virtual void run_tiles(const CommonParams& params) const = 0;
};

}  // namespace softfuse::backward
