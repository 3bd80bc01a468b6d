#include "amd/wave.h"

#include <algorithm>

#include "base/element.h"
#include "machine/cta.h"

namespace softfuse::emulator {
namespace {

template <class Operands>
Operands* of_lane(const WarpOperands& wave, int lane) {
  return static_cast<Operands*>(wave[lane]);
}

struct Permute {
  static void execute(const WarpOperands& wave) {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto* const own = of_lane<Permute>(wave, lane);
      if (own && wave[own->source_lane])
        own->result = of_lane<Permute>(wave, own->source_lane)->value;
    }
  }

  uint32_t value;
  int source_lane;
  uint32_t result = UINT32_MAX;
};

struct Compare {
  static void execute(const WarpOperands& wave) {
    uint64_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (wave[lane] && of_lane<Compare>(wave, lane)->is_set) bits |= uint64_t{1} << lane;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (wave[lane]) of_lane<Compare>(wave, lane)->result = bits;
    }
  }

  bool is_set;
  uint64_t result = 0;
};

void check_one_line(const WarpOperands& wave) {
  const int* first = nullptr;
  for (const void* operand : wave) {
    const auto* const line = static_cast<const int*>(operand);
    if (first == nullptr) first = line;
    if (line != nullptr && *line != *first) trap("a wave's lanes are at different barriers");
  }
}

// A[i][k] lies in lane 16 (k / count) + i, B[k][j] in lane 16 (k / count) + j, and D[i][j] in
// register i % 4 of lane 16 (i / 4) + j.
template <class Element>
struct Mfma {
  static void execute(const WarpOperands& wave) {
    if (std::ranges::count(wave, nullptr) > 0) trap("an MFMA after a lane's exit");
    constexpr int kSide = 16;
    const int count = of_lane<Mfma>(wave, 0)->count;
    float product[kSide][kSide] = {};
    for (int k = 0; k < 4 * count; ++k) {
      float a[kSide];
      float b[kSide];
      for (int i = 0; i < kSide; ++i) {
        const auto* const own = of_lane<Mfma>(wave, kSide * (k / count) + i);
        a[i] = static_cast<float>(own->a[k % count]);
        b[i] = static_cast<float>(own->b[k % count]);
      }
      for (int i = 0; i < kSide; ++i) {
        for (int j = 0; j < kSide; ++j) product[i][j] += a[i] * b[j];
      }
    }
    for (int i = 0; i < kSide; ++i) {
      for (int j = 0; j < kSide; ++j)
        of_lane<Mfma>(wave, kSide * (i / 4) + j)->d[i % 4] += product[i][j];
    }
  }

  const Element* a;
  const Element* b;
  int count;
  float* d;
};

}  // namespace

uint32_t ds_bpermute(uint64_t members, int source_lane, uint32_t value) {
  static constexpr WarpInstruction kPermute{"ds_bpermute", Permute::execute};
  Permute operands{value, source_lane & (kLanes - 1)};
  execute_in_warp(kPermute, members, &operands);
  return operands.result;
}

uint64_t ballot(uint64_t members, bool is_set) {
  static constexpr WarpInstruction kCompare{"v_cmp", Compare::execute};
  Compare operands{is_set};
  execute_in_warp(kCompare, members, &operands);
  return operands.result;
}

void s_barrier(int line) {
  static constexpr WarpInstruction kArrive{"s_barrier", check_one_line};
  execute_in_warp(kArrive, kFullMask, &line);
  barrier_sync(0, kWholeCta);
}

template <class Element>
void mfma_16x16(float (&d)[4], const Element* a, const Element* b, int count) {
  static constexpr WarpInstruction kMfma{"v_mfma", Mfma<Element>::execute};
  Mfma<Element> operands{a, b, count, d};
  execute_in_warp(kMfma, kFullMask, &operands);
}

template void mfma_16x16(float (&)[4], const BFloat16*, const BFloat16*, int);
template void mfma_16x16(float (&)[4], const Float16*, const Float16*, int);
template void mfma_16x16(float (&)[4], const float*, const float*, int);

}  // namespace softfuse::emulator
