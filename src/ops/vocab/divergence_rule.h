// The formulas of a divergence and its gradient, for one vocabulary id. Every back end calls them.
#pragma once

#include <type_traits>

#include "base/team.h"

namespace softfuse::vocab {

// How the formulas compute. The CPU has a type like this one, whose numbers are vectors of ids.
struct ScalarMath {
  using Number = float;

  SOFTFUSE_INLINE static float exp(float x) { return expf(x); }
  SOFTFUSE_INLINE static float log(float x) { return logf(x); }
  SOFTFUSE_INLINE static float abs(float x) { return fabsf(x); }
  SOFTFUSE_INLINE static float at_least(float x, float least) { return fmaxf(x, least); }
};

// What the student and the teacher give one id.
template <class Math, class Number = typename Math::Number>
struct Probabilities {
  SOFTFUSE_INLINE Probabilities(Number own_log_s, Number own_log_t)
      : log_s(own_log_s),
        log_t(own_log_t),
        s(Math::exp(log_s)),
        t(Math::exp(log_t)),
        log_ratio(log_t == log_s ? 0 : log_t - log_s) {}

  Number log_s, log_t, s, t;
  Number log_ratio;  // log(t / s), and 0 where both are masked
};

// The reverse KL and the JSD give an id a multiple of s x (its ratio - the mean ratio under s),
// where the ratio is log(s / t) or log(s / m). For an id that has nearly all of s, that would
// cancel. So such an id's ratio is a pivot, from which the others' count.
struct MeanRatio {
  SOFTFUSE_INLINE static auto is_pivot(const auto& id) { return id.log_s > -0.25F; }

  float pivot = 0;  // 0 without one
  float past_pivot = 0;
};

// Sums over ids.
template <class Number>
struct DivergenceSums {
  SOFTFUSE_INLINE void add(const auto& other) {
    value += other.value;
    pivot += other.pivot;
    others += other.others;
    ratios += other.ratios;
  }

  SOFTFUSE_INLINE DivergenceSums over(auto team) const {
    return {sum_over(team, value), sum_over(team, pivot), sum_over(team, others),
            sum_over(team, ratios)};
  }

  SOFTFUSE_INLINE MeanRatio mean() const {
    const bool has_pivot = others < 0.5;
    return {static_cast<float>(pivot),
            static_cast<float>(has_pivot ? ratios - others * pivot : ratios / others)};
  }

  Number value{};
  Number pivot{};
  Number others{};  // Of s, but for the pivot's
  Number ratios{};  // Of s x ratio, likewise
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

  // Calls `use(kind)` with a std::integral_constant.
  SOFTFUSE_INLINE void with_kind(auto use) const {
    if (kind == Kind::kForward) return use(std::integral_constant<Kind, Kind::kForward>());
    if (kind == Kind::kReverse) return use(std::integral_constant<Kind, Kind::kReverse>());
    use(std::integral_constant<Kind, Kind::kMixed>());
  }

  template <Kind kKind, class Math, class Number>
  SOFTFUSE_INLINE void add_terms(const Probabilities<Math, Number>& id,
                                 DivergenceSums<Number>& sums) const {
    if constexpr (kKind == Kind::kForward) {
      sums.value += term<Math>(id.t, id.s, id.log_ratio);
    } else if constexpr (kKind == Kind::kReverse) {
      sums.value += term<Math>(id.s, id.t, -id.log_ratio);
      add_ratio(id, -id.log_ratio, sums);
    } else {
      const Number m = beta * id.t + rest * id.s;
      const Ratios<Number> over_m = ratios_to_mixture(id);
      sums.value +=
          beta * term<Math>(id.t, m, over_m.teacher) + rest * term<Math>(id.s, m, over_m.student);
      add_ratio(id, over_m.student, sums);
    }
  }

  // With respect to the student's logit.
  template <Kind kKind, class Math, class Number>
  SOFTFUSE_INLINE Number gradient(const Probabilities<Math, Number>& id,
                                  const MeanRatio& mean) const {
    if constexpr (kKind == Kind::kForward) return id.s - id.t;
    const Number ratio = kKind == Kind::kReverse ? -id.log_ratio : ratios_to_mixture(id).student;
    const Number past_pivot =
        MeanRatio::is_pivot(id) || id.log_s == -kInfinity ? 0 : ratio - mean.pivot;
    return (kKind == Kind::kMixed ? rest : 1) * id.s * (past_pivot - mean.past_pivot);
  }

  // On the size of any id's gradient.
  SOFTFUSE_INLINE float gradient_bound(const MeanRatio& mean) const {
    if (is_forward()) return 1;
    return 2 * (mean.pivot + mean.past_pivot + 1) * (kind == Kind::kMixed ? rest : 1);
  }

  Kind kind = Kind::kForward;
  float beta = 0;
  float rest = 1;  // 1 - beta

 private:
  template <class Number>
  struct Ratios {
    Number student, teacher;  // log(s / m) and log(t / m)
  };

  static constexpr float kSeriesLimit = 0.125F;

  template <class Number>
  SOFTFUSE_INLINE static void add_ratio(const auto& id, Number ratio,
                                        DivergenceSums<Number>& sums) {
    const auto is_pivot = MeanRatio::is_pivot(id);
    sums.pivot += is_pivot ? ratio : 0;
    sums.others += is_pivot ? 0 : id.s;
    sums.ratios += is_pivot || id.s == 0 ? 0 : id.s * ratio;
  }

  // p x - p + q, for x = log(p / q). Near 0 that would cancel, so it is a series there.
  template <class Math, class Number>
  SOFTFUSE_INLINE static Number term(Number p, Number q, Number x) {
    const Number series =
        p * x * x *
        (1.0F / 2 - x * (1.0F / 6 - x * (1.0F / 24 - x * (1.0F / 120 - x * (1.0F / 720)))));
    const Number direct = x == kInfinity ? x : p * Math::at_least(x, -FLT_MAX) + (q - p);
    return Math::abs(x) < kSeriesLimit ? series : direct;
  }

  // The larger of s and t is 1 / (1 + y) times m. Series stand in for expm1 and log1p, which would
  // take longer than all the rest.
  template <class Math, class Number>
  SOFTFUSE_INLINE Ratios<Number> ratios_to_mixture(const Probabilities<Math, Number>& id) const {
    const auto student_is_larger = id.log_ratio < 0;
    const Number x = -Math::abs(id.log_ratio);
    const Number lesser_share = student_is_larger ? beta : rest;
    const Number larger_share = student_is_larger ? rest : beta;
    const Number quotient = Math::exp(x);
    const Number series =
        x * (1 + x * (1.0F / 2 + x * (1.0F / 6 + x * (1.0F / 24 + x * (1.0F / 120)))));
    const Number y = lesser_share * (x > -kSeriesLimit ? series : quotient - 1);
    const Number small =
        -y * (1 - y * (1.0F / 2 -
                       y * (1.0F / 3 -
                            y * (1.0F / 4 - y * (1.0F / 5 - y * (1.0F / 6 - y * (1.0F / 7)))))));
    const Number larger =
        y > -kSeriesLimit ? small : -Math::log(larger_share + lesser_share * quotient);
    return {student_is_larger ? larger : larger + x, student_is_larger ? larger + x : larger};
  }
};

}  // namespace softfuse::vocab
