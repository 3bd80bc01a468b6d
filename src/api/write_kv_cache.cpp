// The entry points of the cache write.
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "base/outputs.h"
#include "ops/kv_cache/checks.h"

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

WriteProblem check_inputs(const CacheWrite& write, Caches written) {
  const bool writes_keys = written != Caches::kValues;
  const bool writes_values = written != Caches::kKeys;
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
  const HeadScale key_scale = check_scale("k_scale", write.k_scale, k_cache);
  const HeadScale value_scale = check_scale("v_scale", write.v_scale, v_cache);

  const bool keys_hold_values =
      is_first_columns_of(write.v_cache, write.k_cache) && !k_cache.is_empty();
  if (keys_hold_values) {
    require(is_first_columns_of(write.v, write.k) && is_same_scale(key_scale, value_scale),
            "k_cache overlaps v_cache, which is its first columns; v must then be the first "
            "columns of k, with the same scale");
  } else {
    k_cache.is_apart_from("v_cache", write.v_cache);
  }
  for (const auto& [cache, is_written] :
       {std::pair{k_cache, writes_keys}, std::pair{v_cache, writes_values}}) {
    if (!is_written) continue;
    check_apart(cache.is_writable(), {{"k", write.k},
                                      {"v", write.v},
                                      {"slots", write.slots},
                                      {"k_scale", tensor_of(write.k_scale)},
                                      {"v_scale", tensor_of(write.v_scale)}});
  }
  return {{k.view<3>(), k_cache.view<4>(), key_scale, writes_keys ? dim : 0},
          {v.view<3>(), v_cache.view<4>(), value_scale,
           writes_values && !(keys_hold_values && writes_keys) ? dim_v : 0},
          slots.view<1>(),
          pages * page_size,
          static_cast<int>(page_size),
          tokens,
          heads};
}

}  // namespace

void write_kv_cache(const CacheWrite& write, const Context& context) {
  write_kv_cache(write, Caches::kBoth, context);
}

void write_kv_cache(const CacheWrite& write, Caches written, const Context& context) {
  const WriteProblem problem = check_inputs(write, written);
  const Target target(write.k.device);
  check_indices(problem, write.k.device, context);
  if (problem.rows() > 0 && problem.widest() > 0) target.run_rows(&problem, context);
}

Explanation explain(const CacheWrite& write) {
  check_inputs(write, Caches::kBoth);
  return {Target(write.k.device).backend(), text("write_cache_", write.k_cache.dtype), 0,
          "One pass over the new tokens."};
}

}  // namespace softfuse
