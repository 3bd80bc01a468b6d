// Compares a student's logits with a teacher's, a vector of ids at a time.
#pragma once

#include "arch/cpu/simd.h"
#include "ops/vocab/aux_kernels/divergence.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

// As `vocab::ScalarMath`.
struct VectorMath {
  using Number [[gnu::vector_size(sizeof(Floats))]] = float;  // No template takes `may_alias`.

  SOFTFUSE_INLINE static Floats exp(Floats x) { return cpu::exp(x); }
  SOFTFUSE_INLINE static Floats log(Floats x) { return cpu::log(x); }
  SOFTFUSE_INLINE static Floats abs(Floats x) { return cpu::abs(x); }
  SOFTFUSE_INLINE static Floats at_least(Floats x, float least) {
    return max_lanes(x, splat(least));
  }
};

// As `CompareLogits::compare`. The columns are whole panels.
template <vocab::DivergenceRule::Kind kKind>
vocab::DivergenceSums<double> compare(const vocab::CompareLogits& kernel, int row, Range columns) {
  // Float32 sums lose little over this many vectors.
  constexpr int kRunColumns = kVecWidth * kLanes;
  const vocab::DivergenceRule rule = kernel.divergence;
  const vocab::Comparison token = kernel.comparisons[kernel.tokens.first + row];
  const vocab::RowGradient own = kernel.gradient_of(row);
  const auto* const student = reinterpret_cast<const float*>(kernel.student.at(row, 0));
  const auto* const teacher = reinterpret_cast<const float*>(kernel.teacher.at(row, 0));

  vocab::DivergenceSums<double> total;
  for (int first = columns.begin; first < columns.end; first += kRunColumns) {
    vocab::DivergenceSums<VectorMath::Number> sums;
    for (int column = first; column < min(first + kRunColumns, columns.end); column += kLanes) {
      const Floats logits = load(student + column);
      const vocab::Probabilities<VectorMath> ids(token.student.log_softmax(logits),
                                                 token.teacher.log_softmax(load(teacher + column)));
      if (kernel.sums != nullptr) rule.add_terms<kKind>(ids, sums);
      if (!kernel.out) continue;
      Floats gradients{};
      if (own.divergence != 0) gradients = own.divergence * rule.gradient<kKind>(ids, token.mean);
      if (own.gap_factor != 0)
        gradients += vocab::CompareLogits::entropy_gradient<VectorMath>(own, logits);
      if (kernel.rule.softcap != 0) gradients *= kernel.rule.slope(logits);
      store(reinterpret_cast<float*>(kernel.out.at(row, column)), gradients);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      total.add(vocab::DivergenceSums<float>{sums.value[lane], sums.pivot[lane], sums.others[lane],
                                             sums.ratios[lane]});
    }
  }
  return total;
}

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
