// The two warps of a wave, and the faults that only a wave can have.
#include <gmock/gmock.h>

#include <numeric>
#include <vector>

#include "arch/cdna/built_gpus.h"
#include "arch/cuda/ptx/warp.cuh"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::emulator {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void run_wave(const std::function<void()>& kernel) {
  reset_gpu(kGpus[0], 0);
  launch_grid({1, kLanes, 0}, kernel);
}

TEST(Wave, GivesEachWarpItsOwnShufflesAndVotes) {
  run_wave([] {
    const int thread = threadIdx.x;
    EXPECT_EQ(thread, 32 * ptx::warp() + ptx::lane());
    EXPECT_EQ(__shfl_xor_sync(ptx::kAllLanes, thread, 5), thread ^ 5);
    const uint32_t pattern = ptx::warp() == 0 ? 0x8421F00D : 0x1357ACE0;
    EXPECT_EQ(__ballot_sync(ptx::kAllLanes, pattern >> ptx::lane() & 1), pattern);
    EXPECT_EQ(__reduce_max_sync(0xFF << (ptx::lane() & 24), thread), thread | 7);
  });
}

TEST(Wave, ReportsAnMfmaOfOneWarp) {
  const auto kernel = [] {
    float sums[4] = {};
    if (ptx::warp() == 0) amdgcn::mfma<Float16>(sums, {}, {});
    __syncthreads();
  };
  EXPECT_THAT([&] { run_wave(kernel); }, ThrowsMessage<Fault>(HasSubstr("wait at v_mfma")));
}

TEST(Wave, ReportsWarpsAtDifferentBarriers) {
  const auto kernel = [] {
    if (ptx::warp() == 0) return __syncthreads();
    __syncthreads();
  };
  EXPECT_THAT([&] { run_wave(kernel); }, ThrowsMessage<Fault>(HasSubstr("different barriers")));
}

TEST(Sort, PutsKeysInFallingOrderAndKeepsEqualOnesAsTheyWere) {
  reset_gpu(kGpus[0], 0);
  for (const int count : {1, 2, 3, 64, 65, 700}) {
    std::vector<float> keys(count);
    for (int i = 0; i < count; ++i) keys[i] = i % 9 == 4 ? kInfinity : i * 37 % 11 - 5;
    std::vector<int> items(count), order(count);
    std::iota(items.begin(), items.end(), 0);
    std::vector<std::byte> scratch(vocab::run_sort({.count = count}, nullptr));
    vocab::run_sort(
        {count, keys.data(), items.data(), order.data(), nullptr, scratch.data(), scratch.size()},
        nullptr);
    std::ranges::stable_sort(items, std::greater(), [&](int item) { return keys[item]; });
    EXPECT_EQ(order, items);
  }
}

TEST(BuiltGpus, NamesTheCardAndTheOption) {
  const auto check = [](const char* target) {
    return [=] { cdna::check_is_built_for(Device::cuda(0), "AMD card", target, "gfx942"); };
  };
  EXPECT_NO_THROW(check("gfx942:sramecc+:xnack-")());
  using Error = std::runtime_error;
  EXPECT_THAT(check("gfx950"), ThrowsMessage<Error>(HasSubstr("with gfx950 in SOFTFUSE_GPUS")));
  EXPECT_THAT(
      check("gfx1100"),
      ThrowsMessage<Error>(HasSubstr("AMD card, of the target gfx1100; of AMD's GPUs, only")));
}

}  // namespace
}  // namespace softfuse::emulator
