// The checks that reading and writing a cache share.
#pragma once

#include <optional>
#include <string_view>

#include "base/argument.h"
#include "base/outputs.h"
#include "base/rows.h"
#include "ops/kv_cache/pages.h"
#include "softfuse/paged.h"

namespace softfuse {

inline constexpr std::initializer_list<DType> kHalfTypes = {DType::kBFloat16, DType::kFloat16};
inline constexpr const char* kKeyCacheAxes = "[pages, page_size, Hkv, D]";
inline constexpr const char* kValueCacheAxes = "[pages, page_size, Hkv, Dv]";

// Their types, device, ranks and page counts. `like` is a checked q or k.
inline void check_caches(const Argument& k_cache, const Argument& v_cache, const Argument& like) {
  is_float8(like->dtype) ? k_cache.has_type_of(like)
                         : k_cache.has_type({like->dtype, DType::kFloat8E4M3, DType::kFloat8E5M2,
                                             DType::kFloat8E4M3Fnuz});
  k_cache.is_beside(like).has_rank(4, kKeyCacheAxes);
  v_cache.has_type_of(k_cache).is_beside(like).has_rank(4, kValueCacheAxes);
  k_cache.count(0, "page count");
  k_cache.count(1, "page size", 1);
}

// `name` is the scale's. It must be on the device of `scaled`, whose heads it goes with.
inline HeadScale check_scale(const char* name, const std::optional<Scale>& scale,
                             const Argument& scaled) {
  if (!scale) return {};
  if (const auto* number = std::get_if<double>(&*scale)) {
    require(FLT_MIN <= std::abs(*number) && std::abs(*number) <= FLT_MAX, name, " is ", *number,
            "; it must be finite and not 0 in float32");
    return {{}, static_cast<float>(*number)};
  }
  const Argument tensor(name, std::get<Tensor>(*scale));
  tensor.has_type({DType::kFloat32})
      .is_beside(scaled)
      .broadcasts_to({scaled->shape[-2]}, std::string_view(name) == "q_scale" ? "[Hq]" : "[Hkv]");
  return {tensor.view<1>()};
}

// Of the two caches, both have such scales or neither.
inline bool has_token_scales(const auto& inputs) {
  const auto is_for_tokens = [](const Tensor* scale) {
    return scale != nullptr && scale->shape.rank() >= 3;
  };
  const bool for_keys = is_for_tokens(tensor_of(inputs.k_scale));
  require(for_keys == is_for_tokens(tensor_of(inputs.v_scale)), "only ", for_keys ? 'k' : 'v',
          "_scale has a scale for each token; k_scale and v_scale must both have one, or neither");
  return for_keys;
}

inline TokenScales check_token_scales(const char* name, const std::optional<Scale>& scale,
                                      const Argument& cache) {
  const Argument given(name, *tensor_of(scale));
  given.has_type({DType::kFloat32}).is_beside(cache);
  const bool has_groups = given.rank() > 3;
  const int groups = has_groups ? given.count(3, "count of groups", 1) : 1;
  const Dims& shape = cache->shape;
  has_groups
      ? given.has_shape({shape[0], shape[1], shape[2], groups}, "[pages, page_size, Hkv, groups]")
      : given.has_shape({shape[0], shape[1], shape[2]}, "[pages, page_size, Hkv]");
  require(groups == 1 || shape[3] % (int64_t{groups} * kVecWidth) == 0, name, " has ", groups,
          " groups for the ", shape[3], " columns of ", cache.name(),
          "; each must have the same multiple of ", kVecWidth);
  const View<4> view = given.view<4>();
  const int64_t* strides = view.stride_bytes;
  return {has_groups ? view : View<4>{view.data, {strides[1], strides[2], strides[3]}},
          Divisor(static_cast<int>(shape[3]) / groups)};
}

inline void check_takes_scale(const char* name, const std::optional<Scale>& scale,
                              const Argument& scaled) {
  require(!scale || is_float8(scaled->dtype), name, " is given, but ", scaled.name(), " is ",
          scaled->dtype, "; scales apply to FP8 only");
}

}  // namespace softfuse
