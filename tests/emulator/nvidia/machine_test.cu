// The emulator itself: each mistake that it is there to find, in a tiny kernel.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <set>

#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "machine/gpu.h"

namespace softfuse::emulator {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kThreads = 2 * kLanes;
constexpr int kSharedBytes = 1024;
constexpr int kSeeds = 8;
constexpr int kPoisonedInt = -1;

int* shared_ints() { return reinterpret_cast<int*>(dynamic_shared); }

void run(const std::function<void()>& kernel, unsigned seed = 0) {
  reset_gpu(kGpus[0], seed);
  launch_grid({1, kThreads, kSharedBytes}, kernel);
}

std::string fault_of(const std::function<void()>& kernel) {
  try {
    run(kernel);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "no fault";
}

// All that `reader` sees, over the seeds, of the 7 that `writer` stores before `synchronise`.
std::set<int> values_seen(unsigned writer, unsigned reader, void (*synchronise)()) {
  std::set<int> seen;
  const auto kernel = [&] {
    if (threadIdx.x == writer) shared_ints()[0] = 7;
    synchronise();
    if (threadIdx.x == reader) seen.insert(shared_ints()[0]);
  };
  for (int seed = 0; seed < kSeeds; ++seed) run(kernel, seed);
  return seen;
}

TEST(Machine, ShowsAMissingBarrierWhicheverWarpWrites) {
  for (const auto [writer, reader] : {std::pair{0, 32}, {32, 0}}) {
    EXPECT_THAT(values_seen(writer, reader, __syncthreads), ElementsAre(7));
    EXPECT_THAT(values_seen(writer, reader, [] { __syncwarp(); }), ElementsAre(kPoisonedInt, 7));
  }
}

TEST(Machine, ShowsAMissingSyncwarpWhicheverLaneWrites) {
  for (const auto [writer, reader] : {std::pair{0, 1}, {1, 0}}) {
    EXPECT_THAT(values_seen(writer, reader, [] { __syncwarp(); }), ElementsAre(7));
    EXPECT_THAT(values_seen(writer, reader, [] {}), ElementsAre(kPoisonedInt, 7));
  }
}

TEST(Machine, OrdersOnlyTheWarpThatWaitsAtANamedBarrier) {
  const auto hand_over = [] {
    threadIdx.x < kLanes ? ptx::bar_arrive<kThreads>(1) : ptx::bar_sync<kThreads>(1);
  };
  EXPECT_THAT(values_seen(0, 32, hand_over), ElementsAre(7));
  EXPECT_THAT(values_seen(32, 0, hand_over), ElementsAre(kPoisonedInt, 7));
}

TEST(Machine, PoisonsStaticSharedMemoryForEachCta) {
  std::vector<int> seen;
  launch_grid({2, 1, 0}, [&] {
    __shared__ int value;
    seen.push_back(std::exchange(value, 7));
  });
  EXPECT_THAT(seen, ElementsAre(kPoisonedInt, kPoisonedInt));
}

TEST(Machine, LandsACopyOnlyAtTheWaitForItsGroup) {
  alignas(16) const int source[4] = {7};
  std::vector<std::array<int, 3>> seen;
  run([&] {
    if (threadIdx.x != 0) return;
    int* const ints = shared_ints();
    const auto look = [&] { seen.push_back({ints[0], ints[4], ints[8]}); };
    const auto copy = [&](int index, bool is_live) {
      ints[index] = 1;
      ptx::cp_async(ptx::shared_address(ints + index), reinterpret_cast<const std::byte*>(source),
                    is_live);
    };
    copy(0, true);
    ptx::cp_async_commit();
    copy(4, false);
    ptx::cp_async_commit();
    copy(8, true);
    look();
    ptx::cp_async_wait<1>();
    look();
    ptx::cp_async_wait<0>();
    look();
    ptx::cp_async_wait_all();
    look();
  });
  constexpr int kP = kPoisonedInt;
  EXPECT_THAT(seen, ElementsAre(std::array{kP, kP, kP}, std::array{7, kP, kP}, std::array{7, 0, kP},
                                std::array{7, 0, 7}));
}

TEST(Machine, ReportsAWriteThatRacesWithACopy) {
  const auto kernel = [] {
    if (threadIdx.x != 0) return;
    ptx::cp_async(ptx::shared_address(dynamic_shared), nullptr, /*is_live=*/false);
    shared_ints()[0] = 7;
    ptx::cp_async_wait_all();
  };
  EXPECT_THAT(fault_of(kernel), HasSubstr("cp.async in flight"));
}

TEST(Machine, DoesNotWaitForThreadsThatHaveExited) {
  std::vector<unsigned> ballots;
  run([&] {
    if (threadIdx.x >= 3) return;
    __syncthreads();
    ballots.push_back(__ballot_sync(kFullMask, true));
  });
  EXPECT_THAT(ballots, ElementsAre(0b111, 0b111, 0b111));
}

TEST(Machine, ReportsADeadlockAndRunsOnAfterIt) {
  EXPECT_EQ(fault_of([] { ptx::bar_sync<kThreads>(1 + threadIdx.x / kLanes); }),
            "CTA 0: deadlock; 32 threads from 0 wait at barrier 1; "
            "32 threads from 32 wait at barrier 2");
  EXPECT_THAT(fault_of([] { ptx::lane() == 0 ? __syncthreads() : __syncwarp(); }),
              HasSubstr("62 threads from 1 wait at bar.warp.sync"));
  EXPECT_EQ(fault_of(__syncthreads), "no fault");
}

TEST(Machine, ReportsBadAccessesToSharedMemory) {
  const auto load_at = [](int byte) {
    ptx::load_shared(ptx::shared_address(dynamic_shared) + byte);
  };
  EXPECT_THAT(fault_of([&] { load_at(8); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_of([&] { load_at(kSharedBytes); }), HasSubstr("byte 1024 of 1024"));
  EXPECT_THAT(fault_of([] { dynamic_shared[kSharedBytes] = {}; }), HasSubstr("overran"));
}

}  // namespace
}  // namespace softfuse::emulator
