#include "base/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

#include "helpers/random.h"

namespace softfuse {
namespace {

std::array<float, 1024> memory;

Tensor view(int first, const Dims& shape, const Dims& strides) {
  return {&memory[first], DType::kFloat32, shape, strides, Device::cpu()};
}

std::set<const float*> elements_of(const Tensor& tensor) {
  std::set<const float*> elements;
  for (int i = 0; i < tensor.shape[0]; ++i) {
    for (int j = 0; j < tensor.shape[1]; ++j) {
      elements.insert(static_cast<float*>(tensor.data) + i * tensor.strides[0] +
                      j * tensor.strides[1]);
    }
  }
  return elements;
}

TEST(Overlap, IsNeverMissed) {
  Random random(3);
  const auto any_view = [&] {
    return view(random.between(500, 520), {random.between(1, 5), random.between(1, 5)},
                {random.between(-16, 16), random.between(-4, 4)});
  };
  for (int trial = 0; trial < 50000; ++trial) {
    const Tensor a = any_view();
    const Tensor b = any_view();
    const auto in_a = elements_of(a);
    const auto is_in_a = [&](const float* element) { return in_a.contains(element); };
    ASSERT_TRUE(may_overlap(a, b) || std::ranges::none_of(elements_of(b), is_in_a));
    ASSERT_TRUE(may_overlap_itself(a) || std::ssize(in_a) == a.shape[0] * a.shape[1]);
  }
}

TEST(Overlap, IsNotSeenBetweenSlicesOfOneBuffer) {
  EXPECT_FALSE(may_overlap(view(0, {9, 4, 8}, {64, 16, 1}), view(8, {9, 4, 8}, {64, 16, 1})));
  EXPECT_FALSE(may_overlap(view(0, {9, 6, 8}, {64, 8, 1}), view(48, {2, 9, 8}, {8, 64, 1})));
  EXPECT_FALSE(may_overlap_itself(view(0, {4, 9, 8}, {16, 64, 2})));
}

}  // namespace
}  // namespace softfuse
