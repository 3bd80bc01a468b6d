// The large GEMM on mma.sync, for the same epilogues as arch/sm90/gemm/ has on Hopper. A CTA of
// eight warps has one tile, `kGemmTileSize` rows high. Each warp takes 32 of its rows.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/tile/store.cuh"
#include "arch/sm80/tile/gemm.cuh"
#include "arch/sm80/tile/occupancy.h"
#include "arch/sm80/tile/pipeline.cuh"
#include "base/matrix.h"

namespace softfuse::mma {

// Planes need a second accumulator.
constexpr int gemm_columns(bool has_planes) { return has_planes ? 64 : 128; }

template <class Element_, int kPlanes_, Along kLeft_, Along kRight_>
struct GemmConfig {
  using Element = Element_;
  static constexpr auto kArithmetic =
      std::is_same_v<Element, Float16> ? Arithmetic::kFloat16 : Arithmetic::kBFloat16;
  static constexpr int kPlanes = kPlanes_;
  static constexpr bool kHasPlanes = kPlanes > 1;
  static constexpr Along kLeft = kLeft_;
  static constexpr Along kRight = kRight_;
  static constexpr bool kTransposesLeft = kLeft == Along::kResult;
  static constexpr int kColumns = gemm_columns(kHasPlanes);
  static constexpr int kMTiles = 2;
  static constexpr int kThreads = kGemmTileSize / (kMTiles * kWarpRows) * ptx::kWarpThreads;
  static constexpr int kLeftBytes = kGemmTileSize * kPanelRowBytes;
  static constexpr Footprint kFootprint{0, kLeftBytes + kColumns* kPanelRowBytes, 1};
  static_assert(kFootprint.least_bytes() <= kMinCtaBytes);
};

template <class Epilogue>
struct GemmParams {
  Matrix left;
  Matrix right;
  GemmShape shape;
  int stages;
  Epilogue epilogue;
};

// Walks a tile's depth a panel at a time, past the k-tiles that are left out.
template <class Config, class Params>
class GemmProducer {
 public:
  // The six GEMMs of planes that float32 can tell from 0.
  static constexpr int kStepItems = Config::kHasPlanes ? 6 : 1;

  SOFTFUSE_DEVICE GemmProducer(const Params& params, GemmTile tile, Range depth)
      : params_(params), tile_(tile), depth_(depth) {
    skip_dropped_tiles();
  }

  SOFTFUSE_DEVICE void operator()(uint32_t stage) {
    if (depth_.size() <= 0) return;
    // A digit for each item, the smallest GEMM first.
    const int left_plane = Config::kHasPlanes ? 0x010210 >> 4 * item_ & 3 : 0;
    const int right_plane = Config::kHasPlanes ? 0x001012 >> 4 * item_ & 3 : 0;
    load<Config::kLeft, kGemmTileSize>(stage, params_.left, tile_.row, left_plane);
    load<Config::kRight, Config::kColumns>(stage + Config::kLeftBytes, params_.right, tile_.column,
                                           right_plane);
    if (item_ == 0) ++steps_ahead;
    if (++item_ < kStepItems) return;
    item_ = 0;
    depth_.begin += kPanelColumns;
    if (depth_.begin % kGemmTileSize == 0) skip_dropped_tiles();
  }

  // With one stage, a step is loaded only when it is taken.
  SOFTFUSE_DEVICE bool has_steps() const {
    return steps_ahead > 0 || (kMaxStages == 1 && depth_.size() > 0);
  }

  int steps_ahead = 0;

 private:
  SOFTFUSE_DEVICE void skip_dropped_tiles() {
    while (depth_.size() > 0 && !params_.shape.of_left.has(tile_.row, depth_.begin))
      depth_.begin += kGemmTileSize;
  }

  template <Along kAlong, int kLength>
  SOFTFUSE_DEVICE void load(uint32_t tile, const Matrix& matrix, int first, int plane) const {
    constexpr bool kIsUpright = kAlong == Along::kDepth;
    const int row = kIsUpright ? first : depth_.begin;
    const int column = kIsUpright ? depth_.begin : first;
    Copier<Config::kThreads>::template start<kIsUpright ? kLength : kPanelColumns,
                                             kIsUpright ? 1 : kLength / kPanelColumns>(
        tile,
        matrix.data + plane * matrix.plane_bytes + row * matrix.row_bytes +
            column / kPanelColumns * matrix.panel_bytes,
        matrix.row_bytes, {0, matrix.rows - row}, 2 * (matrix.columns - column),
        matrix.panel_bytes);
  }

  const Params& params_;
  GemmTile tile_;
  Range depth_;
  int item_ = 0;
};

template <class Config, class Epilogue>
__global__ __launch_bounds__(Config::kThreads,
                             1) void gemm(const __grid_constant__ GemmParams<Epilogue> params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();
  const GemmTiling tiling(params.shape, Config::kColumns);
  if (blockIdx.x >= tiling.count()) return;
  const GemmTile place = tiling[blockIdx.x];
  if (!tiling.is_wanted(place)) return;

  GemmProducer<Config, GemmParams<Epilogue>> producer(params, place, tiling.depth_of(place));
  const auto load = [&](uint32_t stage) { producer(stage); };
  Pipeline<Config::kFootprint.stage_bytes> pipeline(ptx::shared_address(memory), params.stages,
                                                    load);
  const int first_row = ptx::warp() * Config::kMTiles * kWarpRows;
  using MTiles = tile::Accumulator<Config::kColumns>[Config::kMTiles];
  const auto add_item = [&](MTiles& sums) {
    const uint32_t stage = pipeline.take(load);
    const Tile<Config::kRight == Along::kDepth ? Config::kColumns : kPanelColumns> right{
        stage + Config::kLeftBytes};
    if constexpr (Config::kTransposesLeft) {
      const ColumnsOf<kPanelColumns> left{{stage}, 2 * first_row};
      add_tile_gemm<Config::kArithmetic, 1, Config::kLeft, Config::kRight>(sums, left, right);
    } else {
      const auto left = Tile<kGemmTileSize>{stage}.from_row(first_row);
      add_tile_gemm<Config::kArithmetic, 1, Config::kLeft, Config::kRight>(sums, left, right);
    }
  };

  MTiles sums = {};
  for (; producer.has_steps(); --producer.steps_ahead) {
    if constexpr (Config::kHasPlanes) {
      // Tensor cores truncate as they add, so each step's sum is kept apart.
      MTiles step = {};
#pragma unroll 1
      for (int item = 0; item < producer.kStepItems; ++item) add_item(step);
#pragma unroll
      for (int m_tile = 0; m_tile < Config::kMTiles; ++m_tile) sums[m_tile].add(step[m_tile]);
    } else {
      add_item(sums);
    }
  }

  __syncthreads();
  using Staging = tile::Staging<typename Config::Element, kPanelColumns>;
#pragma unroll
  for (int m_tile = 0; m_tile < Config::kMTiles; ++m_tile) {
    params.epilogue.template finish<Config>(
        sums[m_tile], {place.row + first_row + m_tile * kWarpRows, place.column, place.split},
        reinterpret_cast<Staging*>(memory)[ptx::warp()]);
  }
}

// Both operands have one format.
template <Along kLeft, Along kRight, class Epilogue>
void launch_gemm(const Matrix& left, const Matrix& right, const GemmShape& shape,
                 const Epilogue& epilogue, SharedMemory shared, void* stream) {
  left.with_types([&](auto element, auto planes) {
    using Config = GemmConfig<decltype(element), planes(), kLeft, kRight>;
    const int ctas = ceil_div(shape.rows.limit, kGemmTileSize) *
                     ceil_div(shape.columns, Config::kColumns) * shape.splits;
    const int stages = fit(Config::kFootprint, shared).stages;
    cuda::launch<gemm<Config, Epilogue>>(
        {ctas, Config::kThreads, stream, Config::kFootprint.bytes(stages)},
        GemmParams<Epilogue>{left, right, shape, stages, epilogue});
  });
}

}  // namespace softfuse::mma
