// A checked merge, and its arithmetic, for the host and the device.
#pragma once

#include "base/element.h"
#include "ops/attention/results.h"
#include "ops/attention/softmax.h"

namespace softfuse {

struct MergeProblem {
  SOFTFUSE_INLINE int64_t rows() const { return int64_t{sequences} * tokens * heads; }

  // Merges `count` vectors of a row, each `kWidth` elements that can be moved as one.
  template <class Element, int kWidth>
  SOFTFUSE_INLINE void merge(int64_t row, int first_vec, int count) const {
    using Values = Vec<Element, kWidth>;
    const int64_t head = row % heads;
    const int64_t token = row / heads % tokens;
    const int64_t sequence = row / heads / tokens;
    const CombinedSoftmax total =
        combine(SoftmaxState::of_term(a.lse.load<float>(sequence, head, token)),
                SoftmaxState::of_term(b.lse.load<float>(sequence, head, token)));
    if (combined.lse && first_vec == 0)
      combined.lse.element<float>(sequence, head, token) = total.state.lse();

    // A side whose factor is 0 may hold anything.
    const auto share = [](Element value, float factor) {
      return factor == 0 ? 0 : factor * static_cast<float>(value);
    };
    for (int vec = first_vec; vec < first_vec + count; ++vec) {
      auto sum = a.out.load<Values>(sequence, token, head, vec * kWidth);
      const auto other = b.out.load<Values>(sequence, token, head, vec * kWidth);
      for (int i = 0; i < kWidth; ++i) {
        sum.values[i] =
            Element(share(sum.values[i], total.factor_a) + share(other.values[i], total.factor_b));
      }
      combined.out.element<Values>(sequence, token, head, vec * kWidth) = sum;
    }
  }

  // Calls `use(element, width)` with the widest vectors that all three layouts allow.
  void with_vecs(auto use) const {
    constexpr int kBytes = 16;
    with_operand_type(a.out.dtype, [&](auto element) {
      if (dim * sizeof(element) % kBytes == 0 && a.out.rows_aligned_to(kBytes) &&
          b.out.rows_aligned_to(kBytes) && combined.out.rows_aligned_to(kBytes)) {
        use(element, std::integral_constant<int, kBytes / sizeof(element)>());
      } else {
        use(element, std::integral_constant<int, 1>());
      }
    });
  }

  AttentionResults a;
  AttentionResults b;
  AttentionResults combined;
  int sequences = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
};

}  // namespace softfuse
