#include <gtest/gtest.h>

#include <set>

#include "arch/cuda/tile/fragment_map.h"
#include "base/divisor.h"
#include "helpers/random.h"
#include "ops/attention/mask/mask.h"

namespace softfuse {
namespace {

TEST(Band, AgreesWithWideArithmeticAtTheLimits) {
  Random random(1);
  const auto extreme = [&] {
    return random.among({random.between(0, 4), INT32_MAX - random.between(0, 4), 1 << 30});
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const Band band{extreme(), extreme()};
    const int keys = extreme();
    const int position = keys - max(extreme(), 1);
    const Range visible = band.visible(position, keys);
    ASSERT_EQ(visible.begin, max<int64_t>(int64_t{position} - band.left, 0));
    ASSERT_EQ(visible.end, clamp<int64_t>(int64_t{position} + band.right + 1, 0, keys));
  }
}

TEST(Divisor, AgreesWithDivisionAroundEveryStep) {
  Random random(5);
  for (int trial = 0; trial < 50000; ++trial) {
    const int power = 1 << random.between(1, 30);
    const int value =
        random.among({power - 1, power, power + 1, random.between(1, power), INT32_MAX});
    const int step = random.among({INT32_MAX, random.between(value, INT32_MAX)}) / value * value;
    for (const int count : {0, step - 1, step, INT32_MAX}) {
      ASSERT_EQ(Divisor(value).quotient(count), count / value);
      ASSERT_EQ(Divisor(value).remainder(count), count % value);
      ASSERT_EQ(Divisor(value).quotient_up(count), ceil_div(count, value));
    }
  }
}

TEST(Splits, LieEndToEndAndDifferByAtMostABlock) {
  Random random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const int begin = random.between(0, 500);
    const Range range{begin, random.among({begin + random.between(0, 3000), INT32_MAX})};
    const int splits = random.between(1, 40);
    const int blocks = ceil_div(range.size(), 128);
    int reached = range.begin;
    for (int index = 0; index < splits; ++index) {
      const Range split = split_of(range, index, splits, 128);
      ASSERT_EQ(split.begin, reached);
      ASSERT_GE(ceil_div(split.size(), 128), blocks / splits);
      ASSERT_LE(ceil_div(split.size(), 128), ceil_div(blocks, splits));
      reached = split.end;
    }
    ASSERT_EQ(reached, range.end);
  }
}

TEST(Fragment, MaskBitsMatchTheColumns) {
  for (int lane = 0; lane < 4; ++lane) {
    for (int begin = 0; begin <= 128; ++begin) {
      for (int end = 0; end <= 128; ++end) {
        const uint32_t bits = columns_as_bits(lane, {begin, end});
        for (int i = 0; i < 64; ++i) {
          const int column = fragment_first_column(lane) + element_column(i);
          ASSERT_EQ((bits >> element_rank(i) & 1) != 0, begin <= column && column < end);
        }
      }
    }
  }
}

TEST(Fragment, AWarpHoldsEachElementOnce) {
  std::set<int> held;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 64; ++i) {
      held.insert(128 * fragment_row(lane, element_row(i)) + fragment_first_column(lane) +
                  element_column(i));
    }
  }
  EXPECT_EQ(held.size(), 128 * kWarpRows);
  EXPECT_EQ(*held.rbegin(), 128 * kWarpRows - 1);
}

TEST(Swizzle, IsTheHardwares128BytePattern) {
  for (int row = 0; row < 64; ++row) {
    for (int byte = 0; byte < 512; ++byte) {
      const int plain = byte / 128 * 64 * 128 + row * 128 + byte % 128;
      ASSERT_EQ(swizzled_offset(64, row, byte), plain ^ ((plain >> 3) & 0x70));
    }
  }
}

}  // namespace
}  // namespace softfuse
