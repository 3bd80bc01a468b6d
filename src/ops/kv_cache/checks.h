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
void check_caches(const Argument& k_cache, const Argument& v_cache, const Argument& like);

// `name` is the scale's. It must be on the device of `cache`, whose heads it goes with.
HeadScale check_scale(const char* name, const std::optional<Scale>& scale, const Argument& cache);
void check_takes_scale(const char* name, const std::optional<Scale>& scale, const Argument& scaled);

// Null for a number.
const Tensor* tensor_of(const std::optional<Scale>& scale);

}  // namespace softfuse
