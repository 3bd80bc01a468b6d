// The two warps that feed a GEMM: one fetches tiles for the pair, and one loads a CTA's stages.
#pragma once

#include "arch/sm90/gemm/shared_storage.cuh"

namespace softfuse::gemm {

// A position in a matrix, as `Staging::send` and the producer want it.
struct MatrixBox {
  SOFTFUSE_DEVICE ptx::BoxOrigin origin(int column) const {
    return {{is_paneled ? 0 : column, row, is_paneled ? column / kPanelColumns : 0, plane, 0}};
  }

  bool is_paneled;
  int row;
  int plane;
};

// Calls `visit(range)` for the depth of each k-tile that the tile multiplies, in order.
SOFTFUSE_DEVICE void for_each_k_tile(const NeededTiles& needed, int row, Range depth, auto visit) {
  for (int first = depth.begin; first < depth.end; first += ptx::kWarpThreads * kGemmTileSize) {
    const int own = first + ptx::lane() * kGemmTileSize;
    uint32_t k_tiles = __ballot_sync(ptx::kAllLanes, own < depth.end && needed.has(row, own));
    for (; k_tiles != 0; k_tiles &= k_tiles - 1) {
      const int begin = first + (__ffs(k_tiles) - 1) * kGemmTileSize;
      visit(Range{begin, min(begin + kGemmTileSize, depth.end)});
    }
  }
}

// By a whole warp, whose lanes look at the tiles of the depth together.
template <class Config>
SOFTFUSE_DEVICE void schedule(const auto& params, SharedStorage<Config>& shared) {
  const GemmShape& shape = params.shape;
  const Queue& queue = params.queue;
  const GemmTiling tiling = params.tiling(Config::kColumns);
  const int tiles = tiling.count();
  const auto find = [&]() -> Work {
    while (true) {
      // Each pair fetches one index too many, and the last of those returns the counter to 0.
      const int work_index = ptx::uniform(
          ptx::lane() == 0 ? atomicInc(queue.work_counter, tiles + queue.pairs - 1) : 0);
      if (work_index >= tiles) return {{}, -1};
      Work work{tiling[work_index], 0};
      if (!tiling.is_wanted(work.tile)) continue;
      for_each_k_tile(shape.of_left, work.tile.row, tiling.depth_of(work.tile),
                      [&](Range depth) { work.steps += ceil_div(depth.size(), kStepDepth); });
      return work;
    }
  };
  const auto fetch = [&](Work& stage) {
    const Work work = find();
    if (ptx::lane() == 0) stage = work;
    return !work.is_end();
  };
  shared.scheduler.template run</*kByWarp=*/true>(fetch, [](const Work&, uint32_t, bool) {});
}

template <class Config, class Epilogue>
class Producer {
 public:
  SOFTFUSE_DEVICE Producer(const Params<Epilogue>& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    const GemmTiling tiling = params_.tiling(Config::kColumns);
    Scheduler::State state;
    for (Work work = take_work(shared_.scheduler, state); !work.is_end();
         work = take_work(shared_.scheduler, state)) {
      const GemmTile own = params_.pair.part_of(work.tile, ptx::rank_in_pair(), Config::kColumns);
      int steps_left = work.steps;
      if (steps_left <= kNoticeSteps) ask_for_work();
      for_each_k_tile(params_.shape.of_left, work.tile.row, tiling.depth_of(work.tile),
                      [&](Range k_tile) {
#pragma unroll 1
                        for (int depth = k_tile.begin; depth < k_tile.end; depth += kStepDepth) {
                          load_step(own, depth);
                          if (--steps_left == kNoticeSteps) ask_for_work();
                        }
                      });
    }
  }

 private:
  static constexpr int kNoticeSteps = 10;

  SOFTFUSE_DEVICE void ask_for_work() {
    if (ptx::rank_in_pair() == 0 && ptx::elect_one()) shared_.scheduler.request();
    __syncwarp();
  }

  // The six GEMMs of planes that float32 can tell from 0, the smallest first.
  SOFTFUSE_DEVICE void load_step(GemmTile tile, int depth) {
    if constexpr (Config::kHasPlanes) {
#pragma unroll 1
      for (int order = 2; order >= 0; --order) {
#pragma unroll 1
        for (int plane = 0; plane <= order; ++plane) load_stage(tile, depth, plane, order - plane);
      }
    } else {
      load_stage(tile, depth, 0, 0);
    }
  }

  static SOFTFUSE_DEVICE ptx::BoxOrigin origin(const cuda::MatrixMap& of, bool is_transposed,
                                               int outer, int inner, int plane) {
    return MatrixBox{of.is_paneled, is_transposed ? inner : outer, plane}.origin(
        is_transposed ? outer : inner);
  }

  SOFTFUSE_DEVICE void load_stage(GemmTile tile, int depth, int left_plane, int right_plane) {
    auto& stage = shared_.stages[state_.index];
    ptx::Mbarrier& full_barrier = shared_.pipeline.acquire(state_);
    if (ptx::elect_one()) {
      const auto load_left = [&](int m_tile, auto copy) {
        copy(params_.left.map,
             origin(params_.left, Config::kTransposesLeft, tile.row + m_tile * kMTileRows, depth,
                    left_plane),
             stage.left[m_tile].address());
      };
      const auto load_right = [&](int half, auto copy) {
        const int first = half * Config::kRightBoxRows;
#pragma unroll
        for (int panel = 0; panel < stage.right.kPanels; ++panel) {
          const int column =
              tile.column + (Config::kTransposesRight ? panel * kPanelColumns : first);
          copy(params_.right.map,
               origin(params_.right, Config::kTransposesRight, column,
                      depth + (Config::kTransposesRight ? first : 0), right_plane),
               stage.right.panel_address(panel, first));
        }
      };
      const uint64_t policy = ptx::cache_policy(ptx::Reuse::kUsual);
      const auto for_itself = [&](const CUtensorMap& map, ptx::BoxOrigin from, uint32_t to) {
        ptx::tma_load(map, from, to, full_barrier, policy);
      };
      const auto for_both = [&](const CUtensorMap& map, ptx::BoxOrigin from, uint32_t to) {
        ptx::tma_load_multicast(ptx::kBothCtas, map, from, to, full_barrier, policy);
      };
      full_barrier.arrive_expect_tx(sizeof(stage));
      if (params_.pair.is_side_by_side) {
        load_left(ptx::rank_in_pair(), for_both);
        load_right(0, for_itself);
        load_right(1, for_itself);
      } else {
        load_left(0, for_itself);
        load_left(1, for_itself);
        load_right(ptx::rank_in_pair(), for_both);
      }
    }
    __syncwarp();
    state_.advance();
  }

  const Params<Epilogue>& params_;
  SharedStorage<Config>& shared_;
  tile::PipelineState<Config::kStages> state_;
};

}  // namespace softfuse::gemm
