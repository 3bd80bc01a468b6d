// A CTA's way from global to swizzled shared memory: every thread copies, and every warp reads.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm80/tile/stages.h"

namespace softfuse::mma {

// Eight neighbouring threads take a row of a panel, a vector each.
template <int kThreads>
struct Copier {
  static constexpr int kRowThreads = kPanelRowBytes / ptx::kCopyBytes;
  static constexpr int kPassRows = kThreads / kRowThreads;

  static SOFTFUSE_DEVICE int row(int pass) {
    return pass * kPassRows + ptx::copying_thread() / kRowThreads;
  }
  static SOFTFUSE_DEVICE int byte() {
    return ptx::copying_thread() % kRowThreads * ptx::kCopyBytes;
  }

  // Where this thread's vector lies in a tile of `kRows` rows.
  template <int kRows>
  static SOFTFUSE_DEVICE uint32_t vec(uint32_t tile, int pass, int panel) {
    static_assert(kRows % kPassRows == 0);
    const int phase = pass % ceil_div(kSwizzleRows, kPassRows);
    return tile + swizzled_offset(kRows, row(phase), byte()) +
           (panel * kRows + (pass - phase) * kPassRows) * kPanelRowBytes;
  }

  // Rows that lie a stride apart. Those outside `live`, and the bytes from `row_bytes` on, become
  // zeros. Without branches it takes more instructions, but they can run between a GEMM's MMAs.
  template <int kRows, int kPanels, bool kMayBranch = true>
  static SOFTFUSE_DEVICE void start(uint32_t tile, const std::byte* first_row, int64_t stride_bytes,
                                    Range live, int row_bytes,
                                    int64_t panel_bytes = kPanelRowBytes) {
    const std::byte* source = first_row + row(0) * stride_bytes + byte();
    const auto copy = [&](int pass, bool is_live) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::cp_async(vec<kRows>(tile, pass, panel), source + panel * panel_bytes,
                      is_live & (panel * kPanelRowBytes + byte() < row_bytes));
      }
      source += kPassRows * stride_bytes;
    };
    if (kMayBranch && live.begin <= 0 && live.end >= kRows) {
#pragma unroll
      for (int pass = 0; pass < kRows / kPassRows; ++pass) copy(pass, true);
      return;
    }
#pragma unroll(kMayBranch ? 1 : kRows / kPassRows)
    for (int pass = 0; pass < kRows / kPassRows; ++pass)
      copy(pass, (live.begin <= row(pass)) & (live.end >= kRows | row(pass) < live.end));
  }
};

// Items pass through it in order, all but one stage ahead. `load(stage)` starts the copies of the
// next item, or does nothing after the last. All calls are made by the whole CTA.
template <int kStageBytes>
class Pipeline {
 public:
  // No warp may still be reading the stages. The first item also waits for earlier copies.
  SOFTFUSE_DEVICE Pipeline(uint32_t first, int stages, auto load)
      : first_(first), stages_(stages), stage_(last()) {
#pragma unroll 1
    for (uint32_t stage = first; stage != last(); stage += kStageBytes) {
      load(stage);
      ptx::cp_async_commit();
    }
  }

  // Returns the next item's stage, and gives up the last one's. `fix_up(stage)` may change the
  // vectors that this thread copied, before any other sees them.
  SOFTFUSE_DEVICE uint32_t take(auto load, auto fix_up) {
    if constexpr (kMaxStages == 1) {
      __syncthreads();
      load(first_);
      fix_up(first_);
      __syncthreads();
      return first_;
    }
    const uint32_t spent = stage_;
    stage_ = spent == last() ? first_ : spent + kStageBytes;
    wait();
    fix_up(stage_);
    __syncthreads();
    load(spent);
    ptx::cp_async_commit();
    return stage_;
  }

  SOFTFUSE_DEVICE uint32_t take(auto load) {
    return take(load, [](uint32_t) {});
  }

 private:
  SOFTFUSE_DEVICE uint32_t last() const { return first_ + (stages_ - 1) * kStageBytes; }

  // The instruction takes only a constant.
  SOFTFUSE_DEVICE void wait() const {
    static_assert(kMaxStages <= 4);
    ptx::cp_async_wait<2>();
    if (stages_ == 4) return;
    ptx::cp_async_wait<1>();
    if (stages_ == 2) ptx::cp_async_wait<0>();
  }

  uint32_t first_;
  int stages_;
  uint32_t stage_;
};

}  // namespace softfuse::mma
