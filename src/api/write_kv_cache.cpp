// The entry points of the cache write.
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "base/outputs.h"
#include "ops/kv_cache/checks.h"
#include "ops/kv_cache/quantise.h"

namespace softfuse {
namespace {

bool is_first_columns_of(const Tensor& part, const Tensor& whole) {
  return part.data == whole.data && part.strides == whole.strides &&
         part.shape[-1] <= whole.shape[-1];
}

bool is_same_scale(const HeadScale& a, const HeadScale& b) {
  return a.number == b.number && a.per_head.data == b.per_head.data &&
         a.per_head.stride_bytes[0] == b.per_head.stride_bytes[0];
}

// Whether v_cache is the first columns of k_cache, so that one write serves both.
bool check_shared_columns(const CacheWrite& write, const QuantiseTokens& problem) {
  if (!is_first_columns_of(write.v_cache, write.k_cache) ||
      Argument("k_cache", write.k_cache).is_empty())
    return false;
  const TokenScales& groups = problem.key_scales;
  const bool has_same_scale =
      groups ? is_first_columns_of(*tensor_of(write.v_scale), *tensor_of(write.k_scale)) &&
                   groups.group_columns.value() == problem.value_scales.group_columns.value()
             : is_same_scale(problem.keys.scale, problem.values.scale);
  require(is_first_columns_of(write.v, write.k) && has_same_scale,
          "k_cache overlaps v_cache, which is its first columns; v must then be the first "
          "columns of k, with the same scale");
  return true;
}

void check_memory(const CacheWrite& write, Written written, bool keys_hold_values) {
  const bool has_scales = has_token_scales(write);
  const Tensor* k_scale = tensor_of(write.k_scale);
  const Tensor* v_scale = tensor_of(write.v_scale);
  const NamedTensor outputs[] = {{"k_cache", write.k_cache},
                                 {"v_cache", write.v_cache},
                                 {"k_scale", k_scale},
                                 {"v_scale", v_scale}};
  const bool is_written[] = {written.k_cache, written.v_cache, written.k_scale && has_scales,
                             written.v_scale && has_scales};
  for (int own = 0; own < 4; ++own) {
    if (!is_written[own]) continue;
    const Argument output(outputs[own].name, *outputs[own].tensor);
    check_apart(output.is_writable(), {{"k", write.k}, {"v", write.v}, {"slots", write.slots}});
    for (int other = 0; other < 4; ++other) {
      const bool is_same = keys_hold_values ? other / 2 == own / 2 : other == own;
      if (!is_same && outputs[other].tensor != nullptr)
        output.is_apart_from(outputs[other].name, *outputs[other].tensor);
    }
  }
}

// Its scales are empty unless there is one for each token.
QuantiseTokens check_inputs(const CacheWrite& write, Written written) {
  const Argument k("k", write.k);
  const Argument v("v", write.v);
  const Argument k_cache("k_cache", write.k_cache);
  const Argument v_cache("v_cache", write.v_cache);
  const Argument slots("slots", write.slots);
  k.has_type(kHalfTypes).has_rank(3, "[T, Hkv, D]");
  v.has_type_of(k).is_beside(k).has_rank(3, "[T, Hkv, Dv]");
  check_caches(k_cache, v_cache, k);

  const int tokens = k.count(0, "token count");
  const int heads = k.count(1, "head count", 1);
  const int dim = k.count(2, "head dim", 1, kMaxHeadDim);
  const int dim_v = v.count(2, "head dim", 1, kMaxHeadDim);
  const int64_t pages = k_cache->shape[0];
  const int64_t page_size = k_cache->shape[1];
  v.has_shape({tokens, heads, dim_v}, "[T, Hkv, Dv]");
  k_cache.has_shape({pages, page_size, heads, dim}, kKeyCacheAxes);
  v_cache.has_shape({pages, page_size, heads, dim_v}, kValueCacheAxes);
  slots.has_type(kIndexTypes).is_beside(k).has_shape({tokens}, "[T]");
  check_takes_scale("k_scale", write.k_scale, k_cache);
  check_takes_scale("v_scale", write.v_scale, v_cache);

  QuantiseTokens problem{{{k.view<3>(), k_cache.view<4>(), {}, written.k_cache ? dim : 0},
                          {v.view<3>(), v_cache.view<4>(), {}, written.v_cache ? dim_v : 0},
                          slots.view<1>(),
                          pages * page_size,
                          static_cast<int>(page_size),
                          tokens,
                          heads},
                         {},
                         {}};
  if (has_token_scales(write)) {
    problem.key_scales = {check_token_scales("k_scale", write.k_scale, k_cache), dim,
                          written.k_scale};
    problem.value_scales = {check_token_scales("v_scale", write.v_scale, v_cache), dim_v,
                            written.v_scale};
  } else {
    problem.keys.scale = check_scale("k_scale", write.k_scale, k_cache);
    problem.values.scale = check_scale("v_scale", write.v_scale, v_cache);
  }
  const bool keys_hold_values = check_shared_columns(write, problem);
  check_memory(write, written, keys_hold_values);
  if (keys_hold_values && written.k_cache) problem.values.dim = 0;
  if (keys_hold_values && written.k_scale) problem.value_scales.are_written = false;
  return problem;
}

constexpr Written kEverything{true, true, true, true};

}  // namespace

void write_kv_cache(const CacheWrite& write, const Context& context) {
  write_kv_cache(write, kEverything, context);
}

void write_kv_cache(const CacheWrite& write, Written written, const Context& context) {
  const QuantiseTokens quantising = check_inputs(write, written);
  const WriteProblem& problem = quantising;
  const Target target(write.k.device);
  check_indices(problem, write.k.device, context);
  if (quantising.key_scales) return target.run_rows(&quantising, context);
  if (problem.rows() > 0 && problem.widest() > 0) target.run_rows(&problem, context);
}

Explanation explain(const CacheWrite& write) {
  check_inputs(write, kEverything);
  return {Target(write.k.device).backend(), text("write_cache_", write.k_cache.dtype), 0,
          "One pass over the new tokens."};
}

}  // namespace softfuse
