// The two warps that feed a product: one draws tiles for the pair, and one loads a block's stages.
#pragma once

#include "arch/sm90/gemm/shared_storage.cuh"

namespace softfuse::gemm {

// A place in a matrix, as `Staging::send` and the loader want it.
struct MatrixBox {
  SOFTFUSE_DEVICE hw::BoxOrigin origin(int column) const {
    return {{is_paneled ? 0 : column, row, is_paneled ? column / kPanelColumns : 0, plane, 0}};
  }

  bool is_paneled;
  int row;
  int plane;
};

// Calls `visit(range)` for the depth of each square that the tile multiplies, in order.
template <class Visit>
SOFTFUSE_DEVICE void for_each_square(const NeededSquares& needed, int row, Range depth,
                                     Visit visit) {
  for (int first = depth.begin; first < depth.end; first += hw::kWarpThreads * kSquare) {
    const int own = first + hw::lane() * kSquare;
    uint32_t squares = __ballot_sync(hw::kAllLanes, own < depth.end && needed.has(row, own));
    for (; squares != 0; squares &= squares - 1) {
      const int begin = first + (__ffs(squares) - 1) * kSquare;
      visit(Range{begin, lesser(begin + kSquare, depth.end)});
    }
  }
}

// Tiles are drawn as late as can be, so that a pair that starts late or runs slowly takes fewer.
template <class Config>
SOFTFUSE_DEVICE void schedule(const ProductShape& shape, const Queue& queue,
                              SharedStorage<Config>& shared) {
  const ProductTiling tiling(shape, Config::kColumns);
  const int tiles = tiling.count();
  JobRing::Place place;
  for (uint32_t parity = 0;;) {
    // Each pair draws one ticket too many, and the last of those returns the counter to 0.
    const int ticket =
        hw::uniform(hw::lane() == 0 ? atomicInc(queue.tickets, tiles + queue.pairs - 1) : 0);
    if (ticket >= tiles) return shared.jobs.give(place, {{}, -1});
    Job job{tiling[ticket], 0};
    if (!tiling.is_wanted(job.tile)) continue;
    for_each_square(shape.of_left, job.tile.row, tiling.depth_of(job.tile),
                    [&](Range depth) { job.steps += ceil_div(depth.size(), kStepDepth); });
    shared.jobs.give(place, job);
    shared.wants_job.wait_or_trap(parity);
    parity ^= 1;
  }
}

template <class Config, class Epilogue>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const Params<Epilogue>& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    const ProductTiling tiling(params_.shape, Config::kColumns);
    JobRing::Place place;
    for (Job job = shared_.jobs.take(place); !job.is_end(); job = shared_.jobs.take(place)) {
      int steps_left = job.steps;
      if (steps_left <= kNoticeSteps) ask_for_job();
      for_each_square(params_.shape.of_left, job.tile.row, tiling.depth_of(job.tile),
                      [&](Range square) {
#pragma unroll 1
                        for (int depth = square.begin; depth < square.end; depth += kStepDepth) {
                          load_step(job.tile, depth);
                          if (--steps_left == kNoticeSteps) ask_for_job();
                        }
                      });
    }
  }

 private:
  static constexpr int kNoticeSteps = 10;

  SOFTFUSE_DEVICE void ask_for_job() {
    if (hw::rank_in_pair() == 0 && hw::elect_lane()) shared_.wants_job.arrive();
    __syncwarp();
  }

  // The six products of planes that float32 can tell from 0, the least first.
  SOFTFUSE_DEVICE void load_step(ProductTile tile, int depth) {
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

  SOFTFUSE_DEVICE void load_stage(ProductTile tile, int depth, int left_plane, int right_plane) {
    auto& stage = shared_.stages[place_.slot];
    hw::Barrier& filled = shared_.ring.claim(place_);
    if (hw::elect_lane()) {
      const uint64_t policy = hw::cache_policy(hw::Reuse::kUsual);
      const auto box = [](const cuda::MatrixMap& of, bool is_transposed, int outer, int inner,
                          int plane) {
        return MatrixBox{of.is_paneled, is_transposed ? inner : outer, plane}.origin(
            is_transposed ? outer : inner);
      };
      filled.arrive_and_expect(sizeof(stage));
#pragma unroll
      for (int slab = 0; slab < kBlockRows / kSlabRows; ++slab) {
        const int row = tile.row + hw::rank_in_pair() * kBlockRows + slab * kSlabRows;
        hw::load_box(params_.left.map,
                     box(params_.left, Config::kTransposesLeft, row, depth, left_plane),
                     stage.left[slab].address(), filled, policy);
      }
      const int own_row = hw::rank_in_pair() * Config::kRightBoxRows;
#pragma unroll
      for (int panel = 0; panel < stage.right.kPanels; ++panel) {
        const int column =
            tile.column + (Config::kTransposesRight ? panel * kPanelColumns : own_row);
        hw::load_box_for(hw::kBothBlocks, params_.right.map,
                         box(params_.right, Config::kTransposesRight, column,
                             depth + (Config::kTransposesRight ? own_row : 0), right_plane),
                         stage.right.panel_address(panel, own_row), filled, policy);
      }
    }
    __syncwarp();
    place_.advance();
  }

  const Params<Epilogue>& params_;
  SharedStorage<Config>& shared_;
  tile::Cursor<Config::kStages> place_;
};

}  // namespace softfuse::gemm
