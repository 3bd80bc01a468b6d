// How MLA's two consumers share the P of a pair of blocks, of which each has computed one.
//
// A thread has one slot with its counterpart, which holds the same rows, since shared memory has no
// room for more. The first consumer writes its P. The second swaps its own for that, and both then
// read the second P.
#pragma once

#include "arch/sm90/attention_8bit/softmax.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::sm90::eight_bit {

// It lives in shared memory. All calls are made by a whole warp, which counts among the consumers'.
template <int kKeys>
class Exchange {
 public:
  SOFTFUSE_DEVICE void init() {
    for (Barriers& own : barriers_) {
      own.has_first.init(1);
      own.has_second.init(1);
      own.is_free.init(1);
    }
  }

  // Takes this consumer's P, and leaves the first block's. `phase` changes with each pair.
  SOFTFUSE_DEVICE void share_first(int warp, uint32_t phase, Probs<kKeys>& probs) {
    Barriers& own = barriers_[warp % ptx::kWarpgroupWarps];
    if (warp < ptx::kWarpgroupWarps) {
      own.is_free.wait(phase ^ 1);
      write(probs);
      own.has_first.arrive_by_warp();
    } else {
      own.has_first.wait(phase);
      const Probs<kKeys> first = read();
      write(probs);
      own.has_second.arrive_by_warp();
      probs = first;
    }
  }

  // Even for a pair that has no second block.
  SOFTFUSE_DEVICE Probs<kKeys> share_second(int warp, uint32_t phase) {
    Barriers& own = barriers_[warp % ptx::kWarpgroupWarps];
    own.has_second.wait(phase);
    const Probs<kKeys> second = read();
    if (warp >= ptx::kWarpgroupWarps) own.is_free.arrive_by_warp();
    return second;
  }

 private:
  static constexpr int kVecs = Probs<kKeys>::kWords / 4;
  using Words = Vec<uint32_t, 4>;

  struct Barriers {
    ptx::Mbarrier has_first;
    ptx::Mbarrier has_second;
    ptx::Mbarrier is_free;
  };

  static SOFTFUSE_DEVICE int thread() {
    return static_cast<unsigned>(ptx::opaque(threadIdx.x)) % ptx::kWarpgroupThreads;
  }

  // It rounds the totals, so that both consumers have the same.
  SOFTFUSE_DEVICE void write(Probs<kKeys>& probs) {
    for (int vec = 0; vec < kVecs; ++vec) {
      const uint32_t* const own = probs.words + 4 * vec;
      words_[vec][thread()] = {own[0], own[1], own[2], own[3]};
    }
    if (thread() % 4 == 0) tops_[thread() / 4] = {probs.top[0], probs.top[1]};
    take_totals(totals_[thread()] = ptx::pack<Float16>(probs.total[0], probs.total[1]), probs);
  }

  SOFTFUSE_DEVICE Probs<kKeys> read() const {
    Probs<kKeys> probs;
    for (int vec = 0; vec < kVecs; ++vec) {
      const Words own = words_[vec][thread()];
      for (int word = 0; word < 4; ++word) probs.words[4 * vec + word] = own.values[word];
    }
    const float2 top = tops_[thread() / 4];
    probs.top[0] = top.x;
    probs.top[1] = top.y;
    take_totals(totals_[thread()], probs);
    __syncwarp();
    return probs;
  }

  static SOFTFUSE_DEVICE void take_totals(uint32_t pair, Probs<kKeys>& probs) {
    for (int row = 0; row < tile::kThreadRows; ++row)
      probs.total[row] = ptx::unpack<Float16>(pair, row);
  }

  Words words_[kVecs][ptx::kWarpgroupThreads];
  uint32_t totals_[ptx::kWarpgroupThreads];
  float2 tops_[ptx::kWarpgroupThreads / 4];
  Barriers barriers_[ptx::kWarpgroupWarps];
};

}  // namespace softfuse::sm90::eight_bit
