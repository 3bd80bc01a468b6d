// The tile scheduler of every persistent kernel on Hopper: forward, backward and GEMM. It fetches a
// tile when a producer asks for one, and broadcasts it to the warps of its CTA or cluster.
//
// Tiles are fetched as late as can be. One that was fetched early could wait here while other CTAs
// have nothing to do, and a CTA that is not resident yet must hold none at all.
#pragma once

#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::tile {

// It lives in shared memory. `Work` has an `is_end()`.
template <class Work, int kStages, bool kSpansCluster = true>
class Scheduler {
  struct Nothing {
    SOFTFUSE_DEVICE void operator()() const {}
  };

 public:
  using State = PipelineState<kStages>;

  SOFTFUSE_DEVICE void init(int cluster_size, int reading_warps) {
    ctas_ = cluster_size;
    pipeline_.init(cluster_size * reading_warps);
    is_wanted_.init(1);
  }

  // By one thread of the cluster's first CTA or, with `kByWarp`, by one whole warp. `fetch(work)`
  // writes the next work tile, or the end and then returns false. `follow(work, how many came
  // before, that result)` runs once it is on its way. `begin_fetch()` need not wait for a free
  // stage.
  template <bool kByWarp = false, class Begin = Nothing>
  SOFTFUSE_DEVICE void run(auto fetch, auto follow, Begin begin_fetch = {}) {
    // A count takes fewer registers than a pipeline state.
    for (uint32_t count = 0;; ++count) {
      begin_fetch();
      pipeline_.acquire(State::after(count));
      Work& work = works_[State::after(count).index];
      const bool is_found = fetch(work);
      if (!kByWarp || ptx::lane() == 0) broadcast(State::after(count));
      if constexpr (kByWarp) __syncwarp();
      follow(work, count, is_found);
      if (!is_found) return;
      is_wanted_.wait(count & 1);
    }
  }

  // These two are for a `fetch` that lists the tile's blocks in global memory.
  SOFTFUSE_DEVICE int stage_of(const auto& work) const {
    return static_cast<const Work*>(&work) - works_;
  }
  SOFTFUSE_DEVICE void publish_list() const {
    if (kSpansCluster && ctas_ > 1) ptx::fence_cluster();
    __syncwarp();
  }

  // For `follow`: waits until every warp is done with an earlier work tile, within the time limit.
  SOFTFUSE_DEVICE const Work& await_done(uint32_t number) {
    const State state = State::after(number);
    pipeline_.empty_barrier(state).wait_or_trap(state.phase);
    return works_[state.index];
  }

  // By one thread of the first CTA, once for each work tile.
  SOFTFUSE_DEVICE void request() { is_wanted_.arrive(); }

  // The rest are by whole warps.
  SOFTFUSE_DEVICE void request_by_warp() {
    if (ptx::elect_one()) request();
    __syncwarp();
  }

  SOFTFUSE_DEVICE Work& wait(State state) {
    pipeline_.wait(state);
    return works_[state.index];
  }
  SOFTFUSE_DEVICE const Work& operator[](State state) const { return works_[state.index]; }

  SOFTFUSE_DEVICE void release(State state) {
    __syncwarp();
    if constexpr (kSpansCluster) {
      ptx::arrive_in_cta_for_warp(pipeline_.empty_barrier(state), 0);
    } else {
      pipeline_.release(state);
    }
    // Or the releasing lane gets its own path through the loop, and nothing in it is uniform.
    __syncwarp();
  }

  // Calls `use(work)` until there is no more. With `kHasLists`, a work tile may point to a list
  // that another CTA has written.
  template <bool kHasLists = false>
  SOFTFUSE_DEVICE void for_each_work(auto use) {
    for (uint32_t count = 0;; ++count) {
      const State state = State::after(count);
      if (ptx::uniform(wait(state).is_end())) return;
      if (kHasLists && ctas_ > 1) ptx::fence_cluster();
      use(works_[state.index]);
      release(state);
    }
  }

 private:
  SOFTFUSE_DEVICE void broadcast(State state) {
    if constexpr (kSpansCluster) {
      ptx::fence_proxy_async();
      for (int rank = 1; rank < ctas_; ++rank) {
        ptx::copy_to_cta(works_[state.index], pipeline_.full_barrier(state), rank);
      }
    }
    pipeline_.full_barrier(state).arrive();
  }

  Work works_[kStages];
  Pipeline<kStages> pipeline_;
  ptx::Mbarrier is_wanted_;
  int ctas_;
};

}  // namespace softfuse::tile
