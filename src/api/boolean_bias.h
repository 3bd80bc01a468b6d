// Makes a boolean bias a part of the mask, so that its empty blocks are not visited.
#pragma once

#include "api/registry.h"
#include "base/workspace.h"
#include "ops/attention/mask/checks.h"
#include "softfuse/paged.h"

namespace softfuse {

class BooleanBias {
 public:
  explicit BooleanBias(const PagedAttentionInputs& /*inputs*/) {}

  // The inputs have been checked.
  explicit BooleanBias(const AttentionInputs& inputs) {
    if (!inputs.bias || inputs.bias->dtype != DType::kBool) return;
    packing_ = packing_of(Argument("bias", *inputs.bias));
    // An axis that was expanded is packed once.
    for (int axis = 0; axis < 4; ++axis) {
      if (packing_.keep.stride_bytes[axis] == 0)
        packing_.shape[axis] = min(packing_.shape[axis], 1);
    }
  }

  // The problem with one more table, which lacks its addresses.
  AttentionProblem joined_to(AttentionProblem problem) {
    if (packing_.items() > 0) table_ = add_table(packing_, problem.mask);
    return problem;
  }

  void reserve(Workspace& workspace) {
    workspace.reserve(packing_.states, packing_.items());
    workspace.reserve(packing_.bits, packing_.items() * BlockMask::kWords);
  }

  // Once the workspace is placed. It completes the table.
  void pack(const Target& target, const Context& context, Mask& mask) const {
    if (packing_.items() == 0) return;
    target.run_rows(&packing_, context);
    mask.tables[table_].states.data = reinterpret_cast<std::byte*>(packing_.states);
    mask.tables[table_].bits = packing_.bits;
  }

 private:
  MaskPacking packing_{};
  int table_ = 0;
};

}  // namespace softfuse
