// A checked call, in the one form that every back end reads. Kernels take it by value.
#pragma once

#include "attention/results.h"
#include "math/score.h"
#include "math/sequence.h"
#include "math/view.h"
#include "softfuse/attention.h"

namespace softfuse {

struct AttentionProblem {
  SOFTFUSE_INLINE int group() const { return heads / kv_heads; }
  SOFTFUSE_INLINE bool is_empty() const {
    return batch.queries.tokens == 0 || heads == 0 || (!batch.is_packed() && batch.size() == 0);
  }

  // The last term of a row's softmax. It is also what turns an invalid sequence's rows into NaN.
  SOFTFUSE_INLINE float sink(Sequence::Kind kind, int head) const {
    if (kind == Sequence::Kind::kInvalid) return kNaN;
    return rule.sinks && kind == Sequence::Kind::kValid ? rule.sinks.load_float(head) : -kInfinity;
  }

  // [sequence, token, head, column]. In the packed form the first stride is 0.
  View<4> q;
  View<4> k;
  View<4> v;
  Batch batch;
  ScoreRule rule;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  int dim_v = 0;
};

AttentionProblem check_inputs(const AttentionInputs& inputs);

// For inputs that have passed their check.
AttentionResults check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs);

}  // namespace softfuse
