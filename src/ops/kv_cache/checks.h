// The checks that reading and writing a cache share.
#pragma once

#include <optional>

#include "base/argument.h"
#include "ops/kv_cache/pages.h"
#include "softfuse/paged.h"

namespace softfuse {

inline constexpr std::initializer_list<DType> kHalfTypes = {DType::kBFloat16, DType::kFloat16};
inline constexpr const char* kKeyCacheAxes = "[pages, page_size, Hkv, D]";
inline constexpr const char* kValueCacheAxes = "[pages, page_size, Hkv, Dv]";

// Their types, device, ranks and page counts. `like` is a checked q or k.
inline void check_caches(const Argument& k_cache, const Argument& v_cache, const Argument& like) {
  k_cache.has_type({like->dtype, DType::kFloat8E4M3, DType::kFloat8E5M2})
      .is_beside(like)
      .has_rank(4, kKeyCacheAxes);
  v_cache.has_type_of(k_cache).is_beside(like).has_rank(4, kValueCacheAxes);
  k_cache.count(0, "page count");
  k_cache.count(1, "page size", 1);
}

// `name` is the scale's. It must be on the device of `cache`, whose heads it goes with.
inline HeadScale check_scale(const char* name, const std::optional<Scale>& scale,
                             const Argument& cache) {
  if (!scale) return {};
  if (const auto* number = std::get_if<double>(&*scale)) {
    require(FLT_MIN <= std::abs(*number) && std::abs(*number) <= FLT_MAX, name, " is ", *number,
            "; it must be finite and not 0 in float32");
    return {{}, static_cast<float>(*number)};
  }
  const Argument tensor(name, std::get<Tensor>(*scale));
  tensor.has_type({DType::kFloat32}).is_beside(cache).broadcasts_to({cache->shape[2]}, "[Hkv]");
  return {tensor.view<1>()};
}

inline void check_takes_scale(const char* name, const std::optional<Scale>& scale,
                              const Argument& scaled) {
  require(!scale || is_float8(scaled->dtype), name, " is given, but ", scaled.name(), " is ",
          scaled->dtype, "; scales apply to FP8 only");
}

}  // namespace softfuse
