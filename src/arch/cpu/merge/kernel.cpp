// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "arch/cpu/merge/kernel.h"

#include "arch/cpu/halves.h"
#include "arch/cpu/simd.h"

namespace softfuse::cpu {
namespace {

using Place = MergeProblem::Place;

template <class Element>
void merge_row(const MergeProblem& problem, Place place, float factor_a, float factor_b) {
  const Row a = place.out(problem.a);
  const Row b = place.out(problem.b);
  const Row out = place.out(problem.combined);
  // A side whose factor is 0 may hold anything.
  const auto sum = [=]<class Values>(Values values_a, Values values_b) {
    const Values of_a = factor_a * values_a;
    const Values of_b = factor_b * values_b;
    return (factor_a == 0 ? Values{} : of_a) + (factor_b == 0 ? Values{} : of_b);
  };
  constexpr int64_t kStep = sizeof(Element);
  const bool are_contiguous =
      a.stride_bytes[0] == kStep && b.stride_bytes[0] == kStep && out.stride_bytes[0] == kStep;
  int first = 0;
#ifdef __F16C__
  if (std::is_same_v<Element, Float16> && are_contiguous) {
    for (; first + kHalfLanes <= place.dim; first += kHalfLanes) {
      const int64_t offset = first * kStep;
      store_halves(out.data + offset,
                   sum(load_halves(a.data + offset), load_halves(b.data + offset)));
    }
  }
#endif
  const auto merge = [=](int64_t step_a, int64_t step_b, int64_t step) {
    for (int i = first; i < place.dim; ++i) {
      *reinterpret_cast<Element*>(out.data + i * step) =
          Element(sum(load_as_float<Element>(a.data + i * step_a),
                      load_as_float<Element>(b.data + i * step_b)));
    }
  };
  are_contiguous ? merge(kStep, kStep, kStep)
                 : merge(a.stride_bytes[0], b.stride_bytes[0], out.stride_bytes[0]);
}

Place next_after(Place place, const MergeProblem& problem) {
  if (++place.head < problem.heads) return place;
  place.head = 0;
  if (++place.token < problem.tokens) return place;
  return {place.sequence + 1, 0, 0, place.dim};
}

// Calls `visit(row, place)` in the order in which an lse lies in memory: a head at a time.
void for_each_by_head(const MergeProblem& problem, Place first, int rows, auto visit) {
  for (int lead = 0; lead < min(rows, problem.heads); ++lead, first = next_after(first, problem)) {
    Place place = first;
    for (int64_t row = lead; row < rows; row += problem.heads) {
      visit(row, place);
      if (++place.token == problem.tokens) place = {place.sequence + 1, 0, place.head, place.dim};
    }
  }
}

// What `combine` gives for each row. Making them writes the total's lse.
struct Factors {
  Factors(const MergeProblem& problem, Place first, int rows) {
    for_each_by_head(problem, first, rows, [&](int64_t row, Place place) {
      a[row] = place.lse(problem.a);
      b[row] = place.lse(problem.b);
    });
    float lse[kMergeRows];
    for (int row = 0; row < rows; row += kLanes) store(lse + row, combine_lanes(a + row, b + row));
    if (!problem.combined.lse) return;
    for_each_by_head(problem, first, rows,
                     [&](int64_t row, Place place) { place.set_lse(problem.combined, lse[row]); });
  }

  // Turns both sides' lse into their factors, and returns the total's.
  static Floats combine_lanes(float* of_a, float* of_b) {
    const Floats top = max_lanes(load(of_a), load(of_b));
    const Floats base = top == -kInfinity ? Floats{} : top;
    const Floats term_a = exp(load(of_a) - base);
    const Floats term_b = exp(load(of_b) - base);
    const Floats sum = term_a + term_b;
    const Floats inverse = sum == 0 ? Floats{} : 1 / sum;
    store(of_a, term_a * inverse);
    store(of_b, term_b * inverse);
    return top + log(sum);
  }

  float a[kMergeRows]{};
  float b[kMergeRows]{};
};

}  // namespace

// Flattened, so that no inline function shared with other files is emitted with these instructions.
template <>
[[gnu::flatten]] void merge_rows<Isa::SOFTFUSE_ISA>(const MergeProblem& problem, int64_t first,
                                                    int rows) {
  Place place = problem.place_of(first);
  const Factors factors(problem, place, rows);
  with_operand_type(problem.a.out.dtype, [&](auto type) {
    for (int row = 0; row < rows; ++row, place = next_after(place, problem))
      merge_row<decltype(type)>(problem, place, factors.a[row], factors.b[row]);
  });
}

}  // namespace softfuse::cpu
