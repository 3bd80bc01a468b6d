#include "base/element.h"

#include <gtest/gtest.h>

#include <cmath>

namespace softfuse {
namespace {

template <class Element>
float value_of(uint32_t code) {
  return static_cast<float>(bits_as<Element>(static_cast<decltype(Element::bits)>(code)));
}

template <class Element>
class Narrowing : public testing::Test {};
using Elements = testing::Types<BFloat16, Float16, Float8E4M3, Float8E5M2, Float8E4M3Fnuz>;
TYPED_TEST_SUITE(Narrowing, Elements, );

TYPED_TEST(Narrowing, RoundsToNearestEven) {
  for (uint32_t code = 0; std::isfinite(value_of<TypeParam>(code + 1)); ++code) {
    const float low = value_of<TypeParam>(code);
    const float middle = low + (value_of<TypeParam>(code + 1) - low) / 2;
    ASSERT_EQ(TypeParam(low).bits, code);
    ASSERT_EQ(TypeParam(std::nextafter(middle, 0.0F)).bits, code);
    ASSERT_EQ(TypeParam(middle).bits, code + code % 2);
    ASSERT_EQ(TypeParam(std::nextafter(middle, kInfinity)).bits, code + 1);
    ASSERT_EQ(static_cast<float>(TypeParam(-low)), -low);
  }
  EXPECT_TRUE(std::isnan(static_cast<float>(TypeParam(kNaN))));
}

TEST(Narrowing, OnlyFp8Saturates) {
  EXPECT_EQ(static_cast<float>(Float8E4M3(kInfinity)), 448);
  EXPECT_EQ(static_cast<float>(Float8E5M2(-1e9F)), -57344);
  EXPECT_EQ(static_cast<float>(Float8E4M3Fnuz(-kInfinity)), -240);
  EXPECT_EQ(static_cast<float>(Float16(65520)), kInfinity);
}

}  // namespace
}  // namespace softfuse
