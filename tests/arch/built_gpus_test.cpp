#include "arch/cuda/built_gpus.h"

#include <gtest/gtest.h>

#include <array>

namespace softfuse::cuda {
namespace {

TEST(BuiltGpus, MachineCodeServesItsOwnMajorOnly) {
  constexpr std::array kAmpere{8};
  EXPECT_EQ(missing_gpu(8, kAmpere, 0), "");
  EXPECT_EQ(missing_gpu(9, kAmpere, 0), "90a");
  EXPECT_EQ(missing_gpu(11, kAmpere, 0), "90");
  EXPECT_EQ(missing_gpu(12, kAmpere, 0), "120");
}

TEST(BuiltGpus, PtxServesLaterCardsOnly) {
  constexpr std::array kBlackwell{10};
  EXPECT_EQ(missing_gpu(8, kBlackwell, 10), "80");
  EXPECT_EQ(missing_gpu(9, kBlackwell, 10), "90a");
  EXPECT_EQ(missing_gpu(13, kBlackwell, 10), "");
}

}  // namespace
}  // namespace softfuse::cuda
