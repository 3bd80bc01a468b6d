// Attention forward on Ampere and later GPUs: persistent CTAs. All threads copy, and
// each warp takes its rows through both GEMMs.
//
// Shared memory holds two work tiles, the tile's queries unless they lie elsewhere, and a pipeline
// of keys and values. There is one CTA-wide barrier for each item of the pipeline.
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/attention/epilogue.cuh"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/tile/online_softmax.cuh"
#include "arch/sm80/attention/producer.cuh"
#include "arch/sm80/tile/wide_gemm.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::sm80 {
namespace {

struct Header {
  WorkTile works[2];
  int work_index;
  int segment;  // The next segment of that work index's keys, or 0
};
static_assert(sizeof(Header) <= mma::kHeaderBytes);

template <class Config>
SOFTFUSE_DEVICE cuda::Worker this_worker() {
  return {static_cast<int>(blockIdx.x), Config::kRows, Config::kSegmentBlocks};
}

// By one thread.
template <class Config>
SOFTFUSE_DEVICE void find_tile(const ForwardParams& params, Header& header, WorkTile& work) {
  const AttentionProblem& problem = params.problem;
  if (!find_work<Config::kIsPaged, Config::kLists>(params.schedule, problem, header.work_index,
                                                   Config::kBlockKeys, work)) {
    work.blocks.count = 0;
    return;
  }
  work.complete<Config>(problem);
  if (!(Config::kLists && params.schedule.lists) && work.blocks.count > Config::kSegmentBlocks) {
    header.segment =
        work.take_segment(params, this_worker<Config>(), Config::kBlockKeys, header.segment);
  }
  const int outer = problem.batch.outer_index(work.sequence);
  work.key_origin = problem.k.at(outer, work.sequence.keys.begin, work.kv_head);
  work.value_origin = problem.v.at(outer, work.sequence.keys.begin, work.kv_head);
}

// By the whole CTA, once no warp reads the last tile's list.
template <class Config>
SOFTFUSE_DEVICE void list_blocks(const ForwardParams& params, Header& header, WorkTile& work) {
  if (!Config::kLists || !params.schedule.lists || ptx::warp() != 0) return;
  __syncwarp();
  const bool is_end = work.is_end();
  // The list replaces the count that this has read.
  __syncwarp();
  if (is_end) return;
  const int next =
      work.list_segment<Config>(params, this_worker<Config>(), blockIdx.x, header.segment).rest;
  __syncwarp();
  if (ptx::lane() == 0) header.segment = next;
}

// One warp's share of a tile, for one part of the values' columns.
template <class Config>
class WarpMainloop {
 public:
  SOFTFUSE_DEVICE WarpMainloop(const ForwardParams& params, const WorkTile& work, int part)
      : params_(params), work_(work), part_(part), first_row_(ptx::warp() * kMTiles * kWarpRows) {}

  SOFTFUSE_DEVICE void attend(uint32_t tiles) {
    Producer<Config> producer(params_, work_, part_);
    const auto load = [&](uint32_t stage) { producer(stage); };
    [[maybe_unused]] const auto held = take_queries(producer, tiles);
    mma::Pipeline<Config::kFootprint.stage_bytes> pipeline(
        tiles + Config::kFootprint.fixed_bytes - mma::kHeaderBytes, params_.stages, load);
    open();

    // A decode's rows all lie with the last warp. The others only copy.
    const bool has_rows = !Config::kIsPaged ||
                          mma::must_multiply(first_row_ + kMTiles * kWarpRows > work_.missing_rows);
    for (int block = work_.blocks.count - 1; block >= 0; --block) {
      const bool is_partial = work_.blocks.is_partial<Config::kLists>(block);
      tile::Accumulator<kKeys> scores[kMTiles] = {};
#pragma unroll 1
      for (int slice = 0; slice < producer.slices(); ++slice) {
        const mma::Tile<kKeys> keys{
            take<Config::kKeyPanels>(pipeline, load, producer.key_slice(slice))};
        const mma::Tile<Config::kRows> queries{
            Config::kIsWide ? keys.address + producer.kKeyTileBytes : tiles};
        if (!has_rows) continue;
        if constexpr (Config::kIsWide) {
          mma::add_slice_gemm<kArithmetic>(scores, queries.from_row(first_row_), keys,
                                           producer.key_bytes() - slice * mma::kSliceBytes);
        } else if constexpr (Config::kShape.holds_queries) {
          mma::add_tile_gemm<kArithmetic, Config::kKeyPanels>(scores, &held, keys);
        } else {
          mma::add_tile_gemm<kArithmetic, Config::kKeyPanels>(scores, queries.from_row(first_row_),
                                                              keys);
        }
      }
      Probs probs[kMTiles];
      if (has_rows) compute_probs(scores, block, is_partial, probs);

      const mma::Tile<kKeys> values{
          take<Config::kValuePanels>(pipeline, load, producer.value_slice())};
      const auto left = [&](int m_tile) -> const Probs& { return probs[m_tile]; };
      if (!has_rows) continue;
      if constexpr (Config::kIsWide) {
        mma::add_part_gemm<kArithmetic>(accum_, left, values,
                                        producer.value_bytes() - part_ * mma::kPartBytes);
      } else {
        mma::add_gemm<kArithmetic>(accum_, left, values);
      }
    }
  }

  SOFTFUSE_DEVICE void store(typename Config::Staging& staging) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      cuda::Epilogue<Config>(rows(m_tile), part_).store(accum_[m_tile], softmax_[m_tile], staging);
    }
  }

 private:
  static constexpr Arithmetic kArithmetic = Config::kArithmetic;
  static constexpr int kMTiles = Config::kMTiles;
  static constexpr int kKeys = Config::kBlockKeys;
  using Rows = cuda::WarpRows<Config>;
  using Probs = tile::Operand<typename Config::Input, kKeys>;

  SOFTFUSE_DEVICE Rows rows(int m_tile) const {
    return {params_, work_, ptx::opaque(first_row_) + m_tile * kWarpRows};
  }

  // Returns them, if the kernel holds them in registers.
  SOFTFUSE_DEVICE auto take_queries(const Producer<Config>& producer, uint32_t tiles) const {
    if constexpr (Config::kShape.holds_queries) {
      mma::HeldRows<kMTiles, Config::kKeyPanels> held;
#pragma unroll
      for (int panel = 0; panel < Config::kKeyPanels; ++panel) {
        producer.template load_queries<1>(tiles, panel * kPanelRowBytes);
        ptx::cp_async_wait_all();
        __syncthreads();
        held.load(panel, mma::Tile<Config::kRows>{tiles}.from_row(first_row_));
        __syncthreads();
      }
      return held;
    } else {
      if constexpr (!Config::kIsWide) producer.load_queries(tiles, 0);
      return nullptr;
    }
  }

  template <int kPanels>
  SOFTFUSE_DEVICE uint32_t take(auto& pipeline, auto load, Slice slice) const {
    return pipeline.take(load, [&](uint32_t stage) {
      Config::template widen<Config, kPanels>(stage, params_.problem, slice);
    });
  }

  SOFTFUSE_DEVICE void open() {
    // The rows take only the size of the keys' scale.
    const float sign = Config::kHasScales && work_.scales.key < 0 ? -1 : 1;
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      factors_[m_tile] = rows(m_tile).load_factors({sign, sign});
      softmax_[m_tile].reset({rows(m_tile).softmax_scale(factors_[m_tile], 0),
                              rows(m_tile).softmax_scale(factors_[m_tile], 1)});
    }
  }

  SOFTFUSE_DEVICE void compute_probs(tile::Accumulator<kKeys> (&scores)[kMTiles], int block,
                                     bool is_partial, Probs (&probs)[kMTiles]) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if constexpr (has_modifier(Config::kScores)) {
        rows(m_tile).modify(scores[m_tile], block, factors_[m_tile]);
      }
      if (is_partial) scores[m_tile].keep(rows(m_tile).mask(block), -kInfinity);
      softmax_[m_tile].absorb(scores[m_tile], probs[m_tile], [&](const auto& factors) {
        accum_[m_tile].update([&](float value, int row, int) { return value * factors[row]; });
      });
      if (cuda::kHasDropout<Config> && params_.problem.dropout)
        probs[m_tile].keep(
            tile::ColumnMask::of_each<kKeys>(rows(m_tile).survivors(block, factors_[m_tile])));
    }
  }

  const ForwardParams& params_;
  const WorkTile& work_;
  int part_;
  int first_row_;
  typename Rows::Factors factors_[kMTiles];
  tile::OnlineSoftmax<typename Config::Input> softmax_[kMTiles];
  tile::Accumulator<Config::kOwnColumns> accum_[kMTiles] = {};
};

template <class Config>
__global__ __launch_bounds__(Config::kThreads, Config::kShape.max_ctas) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& header = *reinterpret_cast<Header*>(memory);
  std::byte* const tiles = memory + mma::kHeaderBytes;
  const Schedule& schedule = params.schedule;
  if (threadIdx.x == 0) cuda::prefetch_parameters<Config>(params);
  if (threadIdx.x == ptx::kWarpThreads) ptx::prefetch_parameters(params.stages);
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();
  if (threadIdx.x == 0) {
    header.work_index = cuda::fetch_work_index(schedule, blockIdx.x);
    header.segment = 0;
    find_tile<Config>(params, header, header.works[0]);
  }

  const int parts = Config::kIsWide ? schedule.partials.columns / Config::kOwnColumns : 1;
  for (int buffer = 0, part = 0;;) {
    if (part == 0) list_blocks<Config>(params, header, header.works[buffer]);
    __syncthreads();
    if (header.works[buffer].is_end()) return;
    WarpMainloop<Config> attender(params, header.works[buffer], part);
    attender.attend(ptx::shared_address(tiles));
    __syncthreads();
    attender.store(reinterpret_cast<typename Config::Staging*>(tiles)[ptx::warp()]);
    if (++part < parts) continue;

    part = 0;
    buffer ^= 1;
    if (threadIdx.x == 0) {
      if (header.segment == 0)
        header.work_index = cuda::fetch_work_index(schedule, header.work_index + schedule.workers);
      find_tile<Config>(params, header, header.works[buffer]);
    }
  }
}

}  // namespace

template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream) {
  with_arithmetic(cuda::arithmetic_of(params.problem), [&](auto arithmetic) {
    if constexpr (arithmetic() <= Arithmetic::kFloat16 ||
                  (kVariants[kVariant].shape.is_wide() &&
                   kVariants[kVariant].use == Use::kTensor)) {
      using Config = ForwardConfig<SourceOf<kVariant, kScores>, arithmetic(), kVariant, kScores>;
      const int bytes = Config::kFootprint.bytes(params.stages);
      cuda::launch<attention_forward<Config>>(
          {params.schedule.workers, Config::kThreads, stream, bytes}, params);
    }
  });
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const ForwardParams&,
                                                                        void*);

}  // namespace softfuse::sm80
