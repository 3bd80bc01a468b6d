// Attention forward on Ampere and later GPUs: persistent blocks of four warps. All threads copy,
// and each warp takes its rows through both products.
//
// Shared memory holds two assignments, the tile's queries unless the kernel is wide, and a ring of
// keys and values. There is one block-wide barrier for each item of the ring.
//
// The build compiles this file once for each SOFTFUSE_SHAPE, SOFTFUSE_PAGED and SOFTFUSE_SCORES.
#include "arch/cuda/attention/epilogue.cuh"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/tile/online_softmax.cuh"
#include "arch/sm80/attention/producer.cuh"
#include "arch/sm80/tile/gemm.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::sm80 {
namespace {

struct Header {
  Assignment works[2];
  int ticket;
  int segment;  // The next of that ticket's keys, or 0
};
static_assert(sizeof(Header) <= mma::kHeaderBytes);

// By one thread.
template <class Config>
SOFTFUSE_DEVICE void assign(const ForwardParams& params, Header& header, Assignment& work) {
  const AttentionProblem& problem = params.problem;
  if (!find_work<Config::kIsPaged>(params.schedule, problem, header.ticket, Config::kBlockKeys,
                                   work)) {
    work.blocks = 0;
    return;
  }
  work.complete<Config::kSource>(problem);
  const gpu::Worker worker{static_cast<int>(blockIdx.x), Config::kRows, Config::kSegmentBlocks};
  if (work.blocks > worker.segment_blocks) {
    header.segment = work.take_segment(params, worker, Config::kBlockKeys, header.segment);
  }
  const int outer = problem.batch.outer_index(work.sequence);
  work.key_origin = problem.k.at(outer, work.sequence.keys.begin, work.kv_head);
  work.value_origin = problem.v.at(outer, work.sequence.keys.begin, work.kv_head);
}

// One warp's share of a tile, for one part of the values' columns.
template <class Config>
class Attender {
 public:
  SOFTFUSE_DEVICE Attender(const ForwardParams& params, const Assignment& work, int part)
      : params_(params), work_(work), part_(part), first_row_(hw::warp() * kSlabs * kWarpRows) {}

  SOFTFUSE_DEVICE void attend(uint32_t tiles) {
    Loader<Config> loader(params_, work_, part_);
    const auto load = [&](uint32_t stage) { loader(stage); };
    if constexpr (!Config::kIsWide) loader.load_queries(tiles, 0);
    mma::Ring<Config::kFootprint.stage_bytes> ring(
        tiles + Config::kFootprint.fixed_bytes - mma::kHeaderBytes, params_.stages, load);
    open();

    // A decode's rows all lie with the last warp. The others only copy.
    const bool has_rows = !Config::kIsPaged || first_row_ + kSlabs * kWarpRows > work_.missing_rows;
    for (int block = work_.blocks - 1; block >= 0; --block) {
      const bool is_masked =
          (block < work_.unmasked_blocks.begin) | (block >= work_.unmasked_blocks.end);
      tile::Accumulator<kKeys> scores[kSlabs] = {};
#pragma unroll 1
      for (int slice = 0; slice < loader.slices(); ++slice) {
        const mma::Tile<kKeys> keys{ring.take(
            load, [&](uint32_t stage) { loader.template widen<Config::kKeyPanels>(stage); })};
        const mma::Tile<Config::kRows> queries{Config::kIsWide ? keys.address + loader.kKeyTileBytes
                                                               : tiles};
        if (!has_rows) continue;
        if constexpr (Config::kIsWide) {
          mma::add_slice_product<kArithmetic>(scores, queries.from_row(first_row_), keys,
                                              loader.key_bytes() - slice * mma::kSliceBytes);
        } else {
          mma::add_tile_product<kArithmetic, Config::kKeyPanels>(
              scores, queries.from_row(first_row_), keys);
        }
      }
      Weights weights[kSlabs];
      if (has_rows) weigh(scores, block, is_masked, weights);

      const mma::Tile<kKeys> values{ring.take(
          load, [&](uint32_t stage) { loader.template widen<Config::kValuePanels>(stage); })};
      const auto left = [&](int slab) -> const Weights& { return weights[slab]; };
      if (!has_rows) continue;
      if constexpr (Config::kIsWide) {
        mma::add_part_product<kArithmetic>(weighted_, left, values,
                                           loader.value_bytes() - part_ * mma::kPartBytes);
      } else {
        mma::add_product<kArithmetic>(weighted_, left, values);
      }
    }
  }

  SOFTFUSE_DEVICE void store(typename Config::Staging& staging) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      gpu::Epilogue<Config>(rows(slab), part_).store(weighted_[slab], softmax_[slab], staging);
    }
  }

 private:
  static constexpr Arithmetic kArithmetic = Config::kArithmetic;
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr int kKeys = Config::kBlockKeys;
  using Rows = gpu::WarpRows<Config>;
  using Weights = tile::Operand<typename Config::Given, kKeys>;

  SOFTFUSE_DEVICE Rows rows(int slab) const {
    return {params_, work_, hw::opaque(first_row_) + slab * kWarpRows};
  }

  SOFTFUSE_DEVICE void open() {
    // The rows take only the size of the keys' scale.
    const float sign = Config::kTakesFp8 && work_.key_scale < 0 ? -1 : 1;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      factors_[slab] = rows(slab).load_factors({sign, sign});
      softmax_[slab].reset({rows(slab).softmax_scale(factors_[slab], 0),
                            rows(slab).softmax_scale(factors_[slab], 1)});
    }
  }

  SOFTFUSE_DEVICE void weigh(tile::Accumulator<kKeys> (&scores)[kSlabs], int block, bool is_masked,
                             Weights (&weights)[kSlabs]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (Config::kScores != Scores::kPlain) {
        rows(slab).modify(scores[slab], block, factors_[slab]);
      }
      if (is_masked) scores[slab].keep(rows(slab).mask(block), -kInfinity);
      softmax_[slab].absorb(scores[slab], weights[slab], [&](const auto& factors) {
        weighted_[slab].update([&](float value, int row, int) { return value * factors[row]; });
      });
    }
  }

  const ForwardParams& params_;
  const Assignment& work_;
  int part_;
  int first_row_;
  typename Rows::Factors factors_[kSlabs];
  tile::OnlineSoftmax<typename Config::Given> softmax_[kSlabs];
  tile::Accumulator<Config::kOwnColumns> weighted_[kSlabs] = {};
};

template <class Config>
__global__ __launch_bounds__(Config::kThreads, Config::kShape.most_blocks) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& header = *reinterpret_cast<Header*>(memory);
  std::byte* const tiles = memory + mma::kHeaderBytes;
  const Schedule& schedule = params.schedule;
  if (threadIdx.x == 0) hw::prefetch_parameters(params);
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  if (threadIdx.x == 0) {
    header.ticket = blockIdx.x;
    header.segment = 0;
    assign<Config>(params, header, header.works[0]);
  }

  const int parts = Config::kIsWide ? schedule.partials.columns / Config::kOwnColumns : 1;
  for (int slot = 0, part = 0;;) {
    __syncthreads();
    if (header.works[slot].is_end()) return;
    Attender<Config> attender(params, header.works[slot], part);
    attender.attend(hw::shared_address(tiles));
    __syncthreads();
    attender.store(reinterpret_cast<typename Config::Staging*>(tiles)[hw::warp()]);
    if (++part < parts) continue;

    part = 0;
    slot ^= 1;
    if (threadIdx.x != 0) continue;
    if (header.segment == 0) {
      header.ticket = schedule.plan == nullptr ? schedule.ticket_after(header.ticket)
                                               : atomicAdd(&schedule.plan->next_ticket, 1);
    }
    assign<Config>(params, header, header.works[slot]);
  }
}

}  // namespace

template <int kShape, bool kIsPaged, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream) {
  with_arithmetic(gpu::arithmetic_of(params.problem), [&](auto arithmetic) {
    if constexpr (arithmetic() <= Arithmetic::kFloat16 || (kShape == kWideShape && !kIsPaged)) {
      using Config = ForwardConfig<arithmetic(), kShape, kIsPaged, kScores>;
      cuda::allow_shared_bytes<attention_forward<Config>>();
      cuda::launch(attention_forward<Config>,
                   {params.schedule.workers, Config::kThreads, stream,
                    Config::kFootprint.bytes(params.stages), /*overlaps_previous=*/true},
                   params);
    }
  });
}

template void launch_forward<SOFTFUSE_SHAPE, SOFTFUSE_PAGED, Scores::SOFTFUSE_SCORES>(
    const ForwardParams&, void*);

}  // namespace softfuse::sm80
