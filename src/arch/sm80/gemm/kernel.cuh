// The large matrix product on mma.sync, for the same epilogues as cuda/gemm/ has on Hopper.
// A block of eight warps has one tile, a square high. Each warp takes 32 of its rows.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/tile/store.cuh"
#include "arch/sm80/tile/gemm.cuh"
#include "arch/sm80/tile/pipeline.cuh"
#include "base/gemm_shape.h"
#include "base/matrix.h"

namespace softfuse::mma {

// Planes need a second accumulator.
constexpr int gemm_columns(bool has_planes) { return has_planes ? 64 : 128; }

template <Arithmetic kArithmetic_, int kPlanes_, Along kLeft_, Along kRight_>
struct GemmConfig {
  static constexpr Arithmetic kArithmetic = kArithmetic_;
  using Element = OperandOf<kArithmetic>;
  static constexpr int kPlanes = kPlanes_;
  static constexpr bool kHasPlanes = kPlanes > 1;
  static constexpr Along kLeft = kLeft_;
  static constexpr Along kRight = kRight_;
  static constexpr bool kTransposesLeft = kLeft == Along::kResult;
  static constexpr int kColumns = gemm_columns(kHasPlanes);
  static constexpr int kSlabs = 2;
  static constexpr int kThreads = kSquare / (kSlabs * kWarpRows) * hw::kWarpThreads;
  static constexpr int kLeftBytes = kSquare * kPanelRowBytes;
  static constexpr Footprint kFootprint{0, kLeftBytes + kColumns* kPanelRowBytes, 1};
  static_assert(kFootprint.bytes(kLeastStages) <= kLeastBlockBytes);
};

template <class Epilogue>
struct GemmParams {
  Matrix left;
  Matrix right;
  ProductShape shape;
  int stages;
  Epilogue epilogue;
};

// Walks a tile's depth a panel at a time, past the squares that are left out.
template <class Config, class Params>
class GemmLoader {
 public:
  // The six products of planes that float32 can tell from 0.
  static constexpr int kStepItems = Config::kHasPlanes ? 6 : 1;

  SOFTFUSE_DEVICE GemmLoader(const Params& params, ProductTile tile, Range depth)
      : params_(params), tile_(tile), depth_(depth) {
    skip_dropped_squares();
  }

  SOFTFUSE_DEVICE void operator()(uint32_t stage) {
    if (depth_.size() <= 0) return;
    // A digit for each item, the least product first.
    const int left_plane = Config::kHasPlanes ? 0x010210 >> 4 * item_ & 3 : 0;
    const int right_plane = Config::kHasPlanes ? 0x001012 >> 4 * item_ & 3 : 0;
    load<Config::kLeft, kSquare>(stage, params_.left, tile_.row, left_plane);
    load<Config::kRight, Config::kColumns>(stage + Config::kLeftBytes, params_.right, tile_.column,
                                           right_plane);
    if (item_ == 0) ++steps_ahead;
    if (++item_ < kStepItems) return;
    item_ = 0;
    depth_.begin += kPanelColumns;
    if (depth_.begin % kSquare == 0) skip_dropped_squares();
  }

  int steps_ahead = 0;

 private:
  SOFTFUSE_DEVICE void skip_dropped_squares() {
    while (depth_.size() > 0 && !params_.shape.of_left.has(tile_.row, depth_.begin))
      depth_.begin += kSquare;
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
  ProductTile tile_;
  Range depth_;
  int item_ = 0;
};

template <class Config, class Epilogue>
__global__ __launch_bounds__(Config::kThreads,
                             1) void gemm(const __grid_constant__ GemmParams<Epilogue> params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  const ProductTiling tiling(params.shape, Config::kColumns);
  if (blockIdx.x >= tiling.count()) return;
  const ProductTile place = tiling[blockIdx.x];
  if (!tiling.is_wanted(place)) return;

  GemmLoader<Config, GemmParams<Epilogue>> loader(params, place, tiling.depth_of(place));
  const auto load = [&](uint32_t stage) { loader(stage); };
  Ring<Config::kFootprint.stage_bytes> ring(hw::shared_address(memory), params.stages, load);
  const int first_row = hw::warp() * Config::kSlabs * kWarpRows;
  using Slabs = tile::Accumulator<Config::kColumns>[Config::kSlabs];
  const auto add_item = [&](Slabs& sums) {
    const uint32_t stage = ring.take(load);
    const Tile<Config::kRight == Along::kDepth ? Config::kColumns : kPanelColumns> right{
        stage + Config::kLeftBytes};
    if constexpr (Config::kTransposesLeft) {
      const ColumnsOf<kPanelColumns> left{{stage}, 2 * first_row};
      add_tile_product<Config::kArithmetic, 1, Config::kLeft, Config::kRight>(sums, left, right);
    } else {
      const auto left = Tile<kSquare>{stage}.from_row(first_row);
      add_tile_product<Config::kArithmetic, 1, Config::kLeft, Config::kRight>(sums, left, right);
    }
  };

  Slabs sums = {};
  for (; loader.steps_ahead > 0; --loader.steps_ahead) {
    if constexpr (Config::kHasPlanes) {
      // Tensor cores truncate as they add, so each step's sum is kept apart.
      Slabs step = {};
#pragma unroll 1
      for (int item = 0; item < loader.kStepItems; ++item) add_item(step);
#pragma unroll
      for (int slab = 0; slab < Config::kSlabs; ++slab) sums[slab].add(step[slab]);
    } else {
      add_item(sums);
    }
  }

  __syncthreads();
  using Staging = tile::Staging<typename Config::Element, kPanelColumns>;
#pragma unroll
  for (int slab = 0; slab < Config::kSlabs; ++slab) {
    params.epilogue.template finish<Config>(
        sums[slab], {place.row + first_row + slab * kWarpRows, place.column, place.split},
        reinterpret_cast<Staging*>(memory)[hw::warp()]);
  }
}

template <class Config, class Epilogue>
void launch_gemm_as(GemmParams<Epilogue> params, SharedMemory shared, void* stream) {
  const ProductShape& shape = params.shape;
  const int blocks = ceil_div(shape.rows.limit, kSquare) *
                     ceil_div(shape.columns, Config::kColumns) * shape.splits;
  params.stages = fit(Config::kFootprint, shared).stages;
  cuda::allow_shared_bytes<gemm<Config, Epilogue>>();
  cuda::launch(gemm<Config, Epilogue>,
               {.blocks = blocks,
                .threads = Config::kThreads,
                .stream = stream,
                .shared_bytes = Config::kFootprint.bytes(params.stages),
                .overlaps_previous = true},
               params);
}

// Both operands have one format.
template <Along kLeft, Along kRight, class Epilogue>
void launch_gemm(const Matrix& left, const Matrix& right, const ProductShape& shape,
                 const Epilogue& epilogue, SharedMemory shared, void* stream) {
  using enum Arithmetic;
  const GemmParams<Epilogue> params{left, right, shape, 0, epilogue};
  if (left.planes > 1) {
    launch_gemm_as<GemmConfig<kBFloat16, 3, kLeft, kRight>>(params, shared, stream);
  } else if (left.dtype == DType::kBFloat16) {
    launch_gemm_as<GemmConfig<kBFloat16, 1, kLeft, kRight>>(params, shared, stream);
  } else {
    launch_gemm_as<GemmConfig<kFloat16, 1, kLeft, kRight>>(params, shared, stream);
  }
}

}  // namespace softfuse::mma
