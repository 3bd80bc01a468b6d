// The formulas of a divergence and its gradient, for one vocabulary id. Every back end calls them.
#pragma once

#include "base/portable.h"

namespace softfuse::vocab {

// What the student and the teacher give one id.
struct Probabilities {
  SOFTFUSE_INLINE Probabilities(float own_log_s, float own_log_t)
      : log_s(own_log_s),
        log_t(own_log_t),
        s(expf(log_s)),
        t(expf(log_t)),
        log_ratio(log_t == log_s ? 0 : log_t - log_s) {}

  float log_s, log_t, s, t;
  float log_ratio;  // log(t / s), and 0 where both are masked
};

// Sums over ids. `of_student` is KL(s, t) for the reverse KL and KL(s, m) for the JSD. The gradient
// needs it.
template <class Number>
struct DivergenceSums {
  SOFTFUSE_INLINE void add(const auto& other) {
    value += other.value;
    of_student += other.of_student;
  }

  Number value = 0;
  Number of_student = 0;
};

// Each KL(p, q) is summed as p log(p / q) - p + q. The total is the same, but no term is negative,
// and a small error in either lse cancels. So a small divergence keeps its digits.
struct DivergenceRule {
  enum class Kind : uint8_t { kForward, kReverse, kMixed };

  DivergenceRule() = default;
  explicit DivergenceRule(double own_beta)
      : beta(fmaxf(static_cast<float>(own_beta), FLT_MIN)), rest(static_cast<float>(1 - own_beta)) {
    if (own_beta > 0) kind = own_beta < 1 ? Kind::kMixed : Kind::kReverse;
  }

  // The gradient then needs nothing but the two lses.
  SOFTFUSE_INLINE bool is_forward() const { return kind == Kind::kForward; }

  SOFTFUSE_INLINE DivergenceSums<float> terms(const Probabilities& id) const {
    if (is_forward()) return {term(id.t, id.s, id.log_ratio), 0};
    if (kind == Kind::kReverse) {
      const float value = term(id.s, id.t, -id.log_ratio);
      return {value, value};
    }
    const float m = beta * id.t + rest * id.s;
    const Ratios over_m = ratios_to_mixture(id);
    const float of_student = term(id.s, m, over_m.student);
    return {beta * term(id.t, m, over_m.teacher) + rest * of_student, of_student};
  }

  // With respect to the student's logit.
  SOFTFUSE_INLINE float gradient(const Probabilities& id, float of_student) const {
    if (is_forward()) return id.s - id.t;
    if (id.log_s == -kInfinity) return 0;
    if (kind == Kind::kReverse) return id.s * (-id.log_ratio - of_student);
    return rest * id.s * (ratios_to_mixture(id).student - of_student);
  }

  // On the size of any id's gradient.
  SOFTFUSE_INLINE float gradient_bound(float of_student) const {
    return is_forward() ? 1 : 2 * (of_student + 1) * (kind == Kind::kMixed ? rest : 1);
  }

  Kind kind = Kind::kForward;
  float beta = 0;
  float rest = 1;  // 1 - beta

 private:
  struct Ratios {
    float student, teacher;  // log(s / m) and log(t / m)
  };

  // p x - p + q, for x = log(p / q). Near 0 that would cancel, so it is a series there.
  SOFTFUSE_INLINE static float term(float p, float q, float x) {
    constexpr float kSeriesLimit = 0.125F;
    if (fabsf(x) < kSeriesLimit) {
      return p * x * x * (1.0F / 2 - x * (1.0F / 6 - x * (1.0F / 24 - x * (1.0F / 120 - x / 720))));
    }
    if (x == kInfinity) return x;
    if (x == -kInfinity) return q;
    return p * x + (q - p);
  }

  SOFTFUSE_INLINE Ratios ratios_to_mixture(const Probabilities& id) const {
    const bool student_is_larger = id.log_ratio < 0;
    const float x = -fabsf(id.log_ratio);
    const float lesser_share = student_is_larger ? beta : rest;
    const float larger_share = student_is_larger ? rest : beta;
    const float shortfall = lesser_share * expm1f(x);
    const float larger =
        shortfall > -0.5F ? -log1pf(shortfall) : -logf(larger_share + lesser_share * expf(x));
    return student_is_larger ? Ratios{larger, larger + x} : Ratios{larger + x, larger};
  }
};

}  // namespace softfuse::vocab
