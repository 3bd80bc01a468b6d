// The build compiles this file once for each instruction set, as SOFTFUSE_ISA.
#include "arch/cpu/merge/kernel.h"

#include "arch/cpu/simd.h"

namespace softfuse::cpu {
namespace {

using Place = MergeProblem::Place;

template <class Element>
void merge_row(const MergeProblem& problem, Place place, float factor_a, float factor_b) {
  const Row a = place.out(problem.a);
  const Row b = place.out(problem.b);
  const Row out = place.out(problem.combined);
  const auto merge = [=](int64_t step_a, int64_t step_b, int64_t step) {
    for (int i = 0; i < place.dim; ++i) {
      // A side whose factor is 0 may hold anything.
      const float of_a = factor_a * load_as_float<Element>(a.data + i * step_a);
      const float of_b = factor_b * load_as_float<Element>(b.data + i * step_b);
      *reinterpret_cast<Element*>(out.data + i * step) =
          Element((factor_a == 0 ? 0 : of_a) + (factor_b == 0 ? 0 : of_b));
    }
  };
  constexpr int64_t kStep = sizeof(Element);
  const bool are_contiguous =
      a.stride_bytes[0] == kStep && b.stride_bytes[0] == kStep && out.stride_bytes[0] == kStep;
  are_contiguous ? merge(kStep, kStep, kStep)
                 : merge(a.stride_bytes[0], b.stride_bytes[0], out.stride_bytes[0]);
}

Place next_after(Place place, const MergeProblem& problem) {
  if (++place.head < problem.heads) return place;
  place.head = 0;
  if (++place.token < problem.tokens) return place;
  return {place.sequence + 1, 0, 0, place.dim};
}

// Up to a vector of rows, whose factors are `combine`'s. Returns the place after them.
template <class Element>
Place merge_some(const MergeProblem& problem, Place place, int rows) {
  Place places[kLanes];
  Floats a{};
  Floats b{};
  for (int row = 0; row < rows; ++row, place = next_after(place, problem)) {
    places[row] = place;
    a[row] = place.lse(problem.a);
    b[row] = place.lse(problem.b);
  }
  const Floats top = max_lanes(a, b);
  const Floats base = top == -kInfinity ? Floats{} : top;
  a = exp(a - base);
  b = exp(b - base);
  const Floats sum = a + b;
  const Floats inverse = sum == 0 ? Floats{} : 1 / sum;
  for (int row = 0; row < rows; ++row) {
    if (problem.combined.lse) places[row].set_lse(problem.combined, top[row] + std::log(sum[row]));
    merge_row<Element>(problem, places[row], a[row] * inverse[row], b[row] * inverse[row]);
  }
  return place;
}

}  // namespace

// Flattened, so that no inline function shared with other files is emitted with these instructions.
template <>
[[gnu::flatten]] void merge_rows<Isa::SOFTFUSE_ISA>(const MergeProblem& problem, int64_t first,
                                                    int64_t end) {
  with_operand_type(problem.a.out.dtype, [&](auto type) {
    Place place = problem.place_of(first);
    for (int64_t row = first; row < end; row += kLanes)
      place = merge_some<decltype(type)>(problem, place,
                                         static_cast<int>(min<int64_t>(end - row, kLanes)));
  });
}

}  // namespace softfuse::cpu
