#include "nvidia/warp.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/element.h"
#include "machine/cta.h"
#include "machine/memory.h"

namespace softfuse::emulator {
namespace {

template <class Operands>
Operands& of_lane(const WarpOperands& warp, int lane) {
  return *static_cast<Operands*>(warp[lane]);
}

void require_whole_warp(const WarpOperands& warp) {
  if (std::ranges::count(warp, nullptr) > 0) trap("an .aligned instruction after a lane's exit");
}

// The manual's groupID and threadID_in_group, from which all fragment layouts follow.
constexpr int group_of(int lane) { return lane / 4; }
constexpr int place_in_group(int lane) { return lane % 4; }

struct Shuffle {
  static void execute(const WarpOperands& warp) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (warp[lane] == nullptr) continue;
      auto& own = of_lane<Shuffle>(warp, lane);
      if (warp[own.source_lane]) own.result = of_lane<Shuffle>(warp, own.source_lane).value;
    }
  }

  uint64_t value;
  int source_lane;
  uint64_t result = UINT64_MAX;
};

struct Vote {
  static void execute(const WarpOperands& warp) {
    uint32_t ballot = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (warp[lane] && of_lane<Vote>(warp, lane).predicate) ballot |= 1U << lane;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (warp[lane]) of_lane<Vote>(warp, lane).result = ballot;
    }
  }

  bool predicate;
  uint32_t result = 0;
};

struct LoadMatrices {
  // Lanes 8m to 8m + 7 give the rows of matrix m. Each group of lanes gets one row, or one column.
  template <bool kIsTransposed>
  static void execute(const WarpOperands& warp) {
    require_whole_warp(warp);
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& row = matrices[lane / 8][lane % 8];
      std::memcpy(row, of_lane<LoadMatrices>(warp, lane).row, sizeof(row));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int m = 0; m < 4; ++m) {
        const auto element = [&](int i) -> uint32_t {
          const int place = 2 * place_in_group(lane) + i;
          return kIsTransposed ? matrices[m][place][group_of(lane)]
                               : matrices[m][group_of(lane)][place];
        };
        of_lane<LoadMatrices>(warp, lane).registers[m] = element(0) | element(1) << 16;
      }
    }
  }

  const std::byte* row;
  uint32_t* registers = nullptr;
};

template <class Element>
struct Mma {
  static constexpr int kPerRegister = std::is_same_v<Element, float> ? 1 : 2;
  static constexpr int kM = 16;
  static constexpr int kN = 8;
  static constexpr int kK = 8 * kPerRegister;

  static float unpack(uint32_t bits, int i) {
    if constexpr (std::is_same_v<Element, float>) {
      return bits_as<float>(bits & 0xFFFFE000);
    } else {
      return static_cast<float>(bits_as<Element>(static_cast<uint16_t>(bits >> 16 * i)));
    }
  }

  static void execute(const WarpOperands& warp) {
    require_whole_warp(warp);
    float matrix_a[kM][kK];
    float matrix_b[kK][kN];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto& own = of_lane<Mma>(warp, lane);
      for (int half = 0; half < 2; ++half) {
        for (int i = 0; i < kPerRegister; ++i) {
          const int k = half * kK / 2 + place_in_group(lane) * kPerRegister + i;
          matrix_a[group_of(lane)][k] = unpack(own.a[2 * half], i);
          matrix_a[group_of(lane) + 8][k] = unpack(own.a[2 * half + 1], i);
          matrix_b[k][group_of(lane)] = unpack(own.b[half], i);
        }
      }
    }
    float product[kM][kN] = {};
    for (int m = 0; m < kM; ++m) {
      for (int k = 0; k < kK; ++k) {
        for (int n = 0; n < kN; ++n) product[m][n] += matrix_a[m][k] * matrix_b[k][n];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        of_lane<Mma>(warp, lane).products[i] =
            product[group_of(lane) + i / 2 * 8][2 * place_in_group(lane) + i % 2];
      }
    }
  }

  const uint32_t* a;
  const uint32_t* b;
  float products[4] = {};
};

}  // namespace

void bar_warp_sync(uint32_t member_mask) {
  static constexpr WarpInstruction kSync{"bar.warp.sync", [](const WarpOperands&) {}};
  execute_in_warp(kSync, member_mask, nullptr);
}

uint64_t shfl_sync(uint32_t member_mask, uint64_t value, int source_lane) {
  static constexpr WarpInstruction kShuffle{"shfl.sync", Shuffle::execute};
  Shuffle operands{value, source_lane & (kLanes - 1)};
  execute_in_warp(kShuffle, member_mask, &operands);
  return operands.result;
}

uint32_t vote_ballot(uint32_t member_mask, bool predicate) {
  static constexpr WarpInstruction kVote{"vote.sync", Vote::execute};
  Vote operands{predicate};
  execute_in_warp(kVote, member_mask, &operands);
  return operands.result;
}

void ldmatrix_x4(uint32_t* registers, uint32_t row_address, bool is_transposed) {
  static constexpr WarpInstruction kPlain{"ldmatrix", LoadMatrices::execute<false>};
  static constexpr WarpInstruction kTransposed{"ldmatrix.trans", LoadMatrices::execute<true>};
  LoadMatrices operands{access_shared(row_address, 16)};
  operands.registers = registers;
  execute_in_warp(is_transposed ? kTransposed : kPlain, kFullMask, &operands);
}

template <class Element>
void mma_sync(float* accumulators, const uint32_t* a, const uint32_t* b) {
  static constexpr WarpInstruction kMma{"mma.sync", Mma<Element>::execute};
  Mma<Element> operands{a, b};
  execute_in_warp(kMma, kFullMask, &operands);
  for (int i = 0; i < 4; ++i) accumulators[i] += operands.products[i];
}

template void mma_sync<BFloat16>(float*, const uint32_t*, const uint32_t*);
template void mma_sync<Float16>(float*, const uint32_t*, const uint32_t*);
template void mma_sync<float>(float*, const uint32_t*, const uint32_t*);

}  // namespace softfuse::emulator
