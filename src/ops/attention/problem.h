// A checked call, in the one form that every back end reads. Kernels take it by value.
#pragma once

#include "ops/attention/dropout.h"
#include "ops/attention/mask/mask.h"
#include "ops/attention/score.h"
#include "ops/kv_cache/pages.h"

namespace softfuse {

struct Splitting {
  int forced = 0;  // 0 leaves it to the planner.
  bool is_batch_invariant = false;
};

struct AttentionProblem {
  SOFTFUSE_INLINE int group() const { return heads / kv_heads; }
  SOFTFUSE_INLINE bool is_empty() const {
    return batch.queries.tokens == 0 || heads == 0 || (!batch.is_packed() && batch.size() == 0);
  }

  // The last term of a row's softmax. It is also what turns an invalid sequence's rows into NaN.
  SOFTFUSE_INLINE float sink(Sequence::Kind kind, int head) const {
    if (kind == Sequence::Kind::kInvalid) return kNaN;
    return sinks && kind == Sequence::Kind::kValid ? sinks.load_float(head) : -kInfinity;
  }

  SOFTFUSE_INLINE float out_factor(int kv_head) const {
    return value_scale.of(kv_head) / out_scale.of(kv_head) * dropout.factor;
  }

  // Persistent CTAs or clusters, of which `resident` fit on the device. The driver spreads CTAs
  // over all SMs, so under a limit each must count for a whole one.
  int count_workers(int resident, int cluster_size = 1) const {
    return min(resident, max_sms / cluster_size);
  }
  bool limits_sms() const { return max_sms != INT32_MAX; }

  // At the end of the struct lies what plain calls never read.
  static constexpr size_t kRareBytes =
      sizeof(KeySpans) + 2 * sizeof(BlockTable) + sizeof(HeadScale) + 2 * sizeof(ScaledRows);

  // Of the tensors below, or any with their rows.
  std::array<int, 4> query_shape(int columns) const {
    return {batch.outer_size(), batch.queries.tokens, heads, columns};
  }
  // Empty for a cache.
  std::array<int, 4> key_shape(int columns) const {
    return {batch.outer_size(), pages ? 0 : batch.keys.tokens, kv_heads, columns};
  }

  // [sequence, token, head, column]. In the packed form the first stride is 0. Paged, k and v are
  // [page, slot, head, column].
  View<4> q;
  View<4> k;
  View<4> v;
  Batch batch;
  ScoreModifier modifier;

  View<1> sinks;  // [head]
  PageTable pages;
  HeadScale key_scale;
  HeadScale value_scale;
  HeadScale out_scale;
  Splitting splitting;
  bool allows_tf32 = false;
  bool allows_fp8 = false;
  int max_sms = INT32_MAX;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  int dim_v = 0;
  Dropout dropout;
  Mask mask;
  HeadScale query_scale;
  ScaledRows scaled_keys;
  ScaledRows scaled_values;
};

}  // namespace softfuse
