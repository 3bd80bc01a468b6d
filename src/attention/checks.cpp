#include "attention/checks.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/numbers.h"

namespace softfuse {
namespace {

Band check_band(Window window, bool causal) {
  require(window.left >= -1 && window.right >= -1, "window is (", window.left, ", ", window.right,
          "); each side must be 0 or more, or -1 for unbounded");
  const auto reach = [](int64_t side) { return side < 0 ? Band::kUnbounded : saturate(side); };
  return {reach(window.left), causal ? 0 : reach(window.right)};
}

}  // namespace

AttentionProblem check_operands(const Argument& q, const Argument& k, const char* k_axes,
                                const Argument& v, const char* v_axes, int64_t outer) {
  AttentionProblem problem;
  problem.heads = q.count(-2, "head count");
  problem.kv_heads = k.count(-2, "head count", 1);
  problem.dim = q.count(-1, "head size", 1, kMaxHeadSize);
  problem.dim_v = v.count(-1, "head size", 1, kMaxHeadSize);

  Dims shape = k->shape;
  shape[0] = outer;
  shape[-1] = problem.dim;
  k.has_shape(shape, k_axes);
  shape[-1] = problem.dim_v;
  v.has_shape(shape, v_axes);
  require(problem.heads % problem.kv_heads == 0, "q has ", problem.heads, " heads and ", k.name(),
          " has ", problem.kv_heads, "; the first must be a multiple of the second");

  problem.q = q.view<4>();
  problem.k = k.view<4>();
  problem.v = v.view<4>();
  return problem;
}

int check_max_length(const char* name, std::optional<int64_t> length) {
  require(length.value_or(0) >= 0, name, " is ", length.value_or(0), "; it must not be negative");
  return saturate(length.value_or(INT32_MAX));
}

Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, int max_length) {
  offsets.has_type(kIndexTypes).is_beside(tokens).has_rank(1, "[B + 1]");
  return {offsets.view<1>(), offsets.count(0, "length", 1) - 1, tokens.count(0, "token count"),
          max_length};
}

ScoreRule check_score_options(const ScoreOptions& options, const Argument& q, int sequences) {
  const int64_t heads = q->shape[-2];
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q->shape[-1])));
  ScoreRule rule;
  rule.scale = check_finite("scale", scale);
  rule.band = check_band(options.window, options.causal);

  if (options.softcap) {
    rule.softcap = check_softcap(*options.softcap);
    rule.scale_over_softcap = ratio_as_float(scale, *options.softcap);
  }
  if (options.alibi_slopes) {
    const Argument slopes("alibi_slopes", *options.alibi_slopes);
    slopes.has_type(kFloatTypes).is_beside(q);
    const Dims per_head{heads};
    const Dims per_sequence{sequences, heads};
    require(slopes->shape == per_head || slopes->shape == per_sequence, "alibi_slopes has shape ",
            slopes->shape, "; it must be [Hq] = ", per_head, " or [B, Hq] = ", per_sequence);
    rule.slopes = slopes.view<2>();
  }
  if (options.sinks) {
    const Argument sinks("sinks", *options.sinks);
    rule.sinks = sinks.has_type(kFloatTypes).is_beside(q).has_shape({heads}, "[Hq]").view<1>();
  }
  return rule;
}

}  // namespace softfuse
