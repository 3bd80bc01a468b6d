// A checked cache write, and its arithmetic, for the host and the device.
#pragma once

#include "ops/kv_cache/pages.h"

namespace softfuse {

struct WriteProblem {
  // The keys or the values.
  struct Side {
    View<3> source;  // [token, head, column]
    View<4> cache;
    HeadScale scale;
    int dim = 0;  // 0 leaves this cache alone.
  };

  SOFTFUSE_INLINE int64_t rows() const { return int64_t{tokens} * heads; }
  SOFTFUSE_INLINE int widest() const { return max(keys.dim, values.dim); }

  // Writes `count` vectors of a row's key and value, each `kWidth` elements that move as one.
  template <class Element, class Stored, int kWidth>
  SOFTFUSE_INLINE void write(int64_t row, int first_vec, int count) const {
    const int64_t token = row / heads;
    const auto head = static_cast<int>(row % heads);
    const int64_t slot = slots.load_index(token);
    if (slot < 0 || slot >= slot_count) return;

    const auto write_side = [&](const Side& side) {
      const float scale = side.scale.of(head);
      const int end = min((first_vec + count) * kWidth, side.dim);
      for (int column = first_vec * kWidth; column < end; column += kWidth) {
        side.cache.element<Vec<Stored, kWidth>>(slot / page_size, slot % page_size, head, column) =
            store_as<Stored>(side.source.load<Vec<Element, kWidth>>(token, head, column), scale);
      }
    };
    write_side(keys);
    write_side(values);
  }

  // Calls `use(element, stored, width)` with the widest vectors that all four layouts allow.
  void with_vecs(auto use) const {
    constexpr int kWidth = 8;
    const auto is_aligned = [](const Side& side) {
      return side.dim % kWidth == 0 &&
             side.source.rows_aligned_to(kWidth * size_of(side.source.dtype)) &&
             side.cache.rows_aligned_to(kWidth * size_of(side.cache.dtype));
    };
    const auto use_types = [&](auto element, auto stored) {
      if (is_aligned(keys) && is_aligned(values)) {
        return use(element, stored, std::integral_constant<int, kWidth>());
      }
      use(element, stored, std::integral_constant<int, 1>());
    };
    with_half_type(keys.source.dtype, [&](auto element) {
      if (keys.cache.dtype == DType::kFloat8E4M3) return use_types(element, Float8E4M3{});
      if (keys.cache.dtype == DType::kFloat8E5M2) return use_types(element, Float8E5M2{});
      if (keys.cache.dtype == DType::kFloat8E4M3Fnuz) return use_types(element, Float8E4M3Fnuz{});
      use_types(element, element);
    });
  }

  Side keys;
  Side values;
  View<1> slots;
  int64_t slot_count = 0;
  int page_size = 0;
  int tokens = 0;
  int heads = 0;

 private:
  template <class Stored, class Element, int kWidth>
  SOFTFUSE_INLINE static Vec<Stored, kWidth> store_as(Vec<Element, kWidth> real,
                                                      [[maybe_unused]] float scale) {
    if constexpr (std::is_same_v<Stored, Element>) {
      return real;
    } else {
      Vec<Stored, kWidth> stored;
      for (int i = 0; i < kWidth; ++i) {
        stored.values[i] = Stored(divide_exactly(static_cast<float>(real.values[i]), scale));
      }
      return stored;
    }
  }
};

}  // namespace softfuse
