// What the wide kernels of both passes share: their stages, how those are filled, and P's way
// through the workspace.
//
//   mbarriers       signalled by                                awaited by
//   scheduler       the first CTA's scheduler                   every producer and consumer warp
//   stage pipeline  the producers of the same rows or columns   the consumers
//   probs_ready     the consumer warps of the same rows         the producer
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/ptx/numbers.cuh"
#include "arch/sm90/attention/variants.h"
#include "arch/sm90/attention_wide/cluster_shape.h"
#include "arch/sm90/tile/scheduler.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kStages = 4;
inline constexpr int kConsumerWarps = 2 * ptx::kWarpgroupWarps;
inline constexpr int kConsumerThreads = kConsumerWarps * ptx::kWarpThreads;
enum ConsumerBarrier : int { kSplitBarrier = 1, kTableBarrier };
// P for a CTA's rows and one step of keys.
inline constexpr int kStepBytes = kBlockRows * kPanelRowBytes;

template <Arithmetic kArithmetic, int kColumns>
struct StageConfig {
  static constexpr bool kSplitsFloats = kArithmetic == Arithmetic::kFp32;
  static constexpr bool kIsFloat = kSplitsFloats || kArithmetic == Arithmetic::kTf32;
  using Input = OperandOf<kArithmetic>;

  static constexpr int kOwnColumns = kColumns;
  static constexpr int kOwnBlocks = kOwnColumns / kBlockKeys;
  static constexpr int kStepDepth = kPanelRowBytes / sizeof(Input);
  static constexpr int kBlockSteps = kBlockKeys / kStepDepth;
  static constexpr int kWorkStages = wide::kWorkStages;
  static constexpr bool kTransposesScores = false;
  using Staging = tile::TmaStaging<Input, kStepDepth>;
};

// Queries and keys, or P and values. P has no swizzle.
template <class Config>
struct Stage {
  using Input = typename Config::Input;

  tile::SharedTile<Input, kBoxRows, Config::kStepDepth> left[kBlockRows / kBoxRows];
  union {
    tile::SharedTile<Input, Config::kOwnColumns, Config::kStepDepth> keys;
    tile::SharedTile<Input, Config::kStepDepth, Config::kOwnColumns> values;
  };
};

template <class Config>
struct Stages {
  SOFTFUSE_DEVICE void init_stages(const ClusterShape& cluster) {
    stage_pipeline.init((cluster.down + cluster.across - 1) * kConsumerWarps);
    probs_ready.init(cluster.across * kConsumerWarps);
  }

  Stage<Config> stages[kStages];
  std::array<typename Config::Staging, Config::kIsFloat ? 0 : kConsumerWarps> staging;
  std::array<Stage<Config>, Config::kSplitsFloats ? 2 : 0> low_parts;
  tile::Pipeline<kStages> stage_pipeline;
  ptx::Mbarrier probs_ready;
};

// What follows from a CTA's index. Calls are made by whole warps.
template <class Config>
struct CtaPlace : CtaCoord {
  SOFTFUSE_DEVICE explicit CtaPlace(const ClusterMemory& memory)
      : CtaCoord(memory.cluster, blockIdx.x & (memory.cluster.size() - 1)), memory(memory) {}

  SOFTFUSE_DEVICE std::byte* probs_of(int block) const {
    return memory.probs + (blockIdx.x >> (memory.cluster.across - 1)) * memory.probs_bytes +
           block * Config::kBlockSteps * kStepBytes;
  }

  // Stores a consumer warp's rows of a block, or some of their elements. `pair(i)` gives two of the
  // thread's, as floats or already packed.
  SOFTFUSE_DEVICE void store_probs(int block, int warp, uint64_t policy, auto pair,
                                   Range elements = {0, kBlockKeys / 2}) const {
    constexpr int kBytes = sizeof(typename Config::Input);
    std::byte* const first =
        probs_of(block) + plain_offset(warp * kWarpRows + fragment_row(ptx::lane(), 0),
                                       fragment_first_column(ptx::lane()) * kBytes);
#pragma unroll
    for (int i = elements.begin; i < elements.end; i += 2) {
      const int column = element_column(i);
      ptx::store_global(first + column / Config::kStepDepth * kStepBytes +
                            plain_offset(8 * element_row(i), column % Config::kStepDepth * kBytes),
                        as_stored(pair(i)), policy);
    }
  }

  static SOFTFUSE_DEVICE uint32_t as_stored(uint32_t packed) { return packed; }
  static SOFTFUSE_DEVICE auto as_stored(float2 pair) {
    if constexpr (Config::kSplitsFloats) {
      return bits_as<uint2>(pair);
    } else if constexpr (Config::kIsFloat) {
      return uint2{ptx::round_to_tf32(pair.x), ptx::round_to_tf32(pair.y)};
    } else {
      return ptx::pack<typename Config::Input>(pair.x, pair.y);
    }
  }

  // The producers may then read P.
  SOFTFUSE_DEVICE void publish_probs(Stages<Config>& shared) const {
    ptx::fence_proxy_async_global();
    __syncwarp();
    if ((same_rows >> ptx::lane() & 1) != 0) ptx::arrive_in_cta(shared.probs_ready, ptx::lane());
    __syncwarp();
  }

  const ClusterMemory& memory;
};

// L2 can hold every cluster's P only if it is small.
SOFTFUSE_DEVICE uint64_t probs_policy(int blocks) {
  constexpr int kMaxCachedBlocks = 16;
  return ptx::cache_policy(blocks <= kMaxCachedBlocks ? ptx::Reuse::kOften : ptx::Reuse::kOnce);
}

// A tensor, and how long L2 should keep it.
struct TmaSource {
  const CUtensorMap& map;
  uint64_t policy;
};

// One warp, which loads its CTA's share of what the cluster has in common.
template <class Config>
class StageFiller {
 public:
  SOFTFUSE_DEVICE StageFiller(const ClusterMemory& memory, Stages<Config>& shared)
      : shared_(shared), coord_(memory) {}

  SOFTFUSE_DEVICE const CtaPlace<Config>& coord() const { return coord_; }

  // `rows` starts at this CTA's, and one box of them is `box_tokens`.
  SOFTFUSE_DEVICE void load_for_scores(TmaSource left, tile::RowRun rows, int box_tokens,
                                       TmaSource right,
                                       const tile::RowRun (&blocks)[Config::kOwnBlocks],
                                       int depth) {
    constexpr int kBlockBoxes = kBlockKeys / kBoxRows;
#pragma unroll 1
    for (int column = 0; column < depth; column += Config::kStepDepth) {
      fill([&](Stage<Config>& stage, ptx::Mbarrier& full_barrier) {
#pragma unroll
        for (int box = 0; box < kBlockRows / kBoxRows; ++box) {
          if ((box & (cluster().across - 1)) != coord_.column) continue;
          ptx::tma_load_multicast(coord_.same_rows, left.map,
                                  rows.after(box * box_tokens).origin(column),
                                  stage.left[box].address(), full_barrier, left.policy);
        }
#pragma unroll
        for (int box = 0; box < Config::kOwnColumns / kBoxRows; ++box) {
          if ((box & (cluster().down - 1)) != coord_.row) continue;
          const tile::RowRun run = blocks[box / kBlockBoxes].after(box % kBlockBoxes * kBoxRows);
          ptx::tma_load_multicast(coord_.same_columns, right.map, run.origin(column),
                                  stage.keys.panel_address(0, box * kBoxRows), full_barrier,
                                  right.policy);
        }
      });
    }
  }

  SOFTFUSE_DEVICE void await_probs() {
    shared_.probs_ready.wait_or_trap(probs_phase_ & 1);
    ++probs_phase_;
    ptx::fence_proxy_async_global();
  }

  SOFTFUSE_DEVICE void load_for_values(int block, uint64_t probs_policy, TmaSource right,
                                       tile::RowRun rows, int part, int first_step = 0) {
#pragma unroll 1
    for (int step = first_step; step < Config::kBlockSteps; ++step) {
      fill([&](Stage<Config>& stage, ptx::Mbarrier& full_barrier) {
        const int share = kStepBytes >> (cluster().across - 1);
        ptx::bulk_load_multicast(
            coord_.same_rows, coord_.probs_of(block) + step * kStepBytes + coord_.column * share,
            share, stage.left[coord_.column].address(), full_barrier, probs_policy);
#pragma unroll
        for (int panel = 0; panel < stage.values.kPanels; ++panel) {
          if ((panel & (cluster().down - 1)) != coord_.row) continue;
          const int column = part * Config::kOwnColumns + panel * stage.values.kPanelColumns;
          ptx::tma_load_multicast(coord_.same_columns, right.map,
                                  rows.after(step * Config::kStepDepth).origin(column),
                                  stage.values.panel_address(panel, 0), full_barrier, right.policy);
        }
      });
    }
  }

 private:
  SOFTFUSE_DEVICE const ClusterShape& cluster() const { return coord_.memory.cluster; }

  // Calls `load(stage, full_barrier)` in one lane.
  SOFTFUSE_DEVICE void fill(auto load) {
    ptx::Mbarrier& full_barrier = shared_.stage_pipeline.acquire(state_);
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx(sizeof(Stage<Config>));
      load(shared_.stages[state_.index], full_barrier);
    }
    __syncwarp();
    state_.advance();
  }

  Stages<Config>& shared_;
  CtaPlace<Config> coord_;
  tile::PipelineState<kStages> state_;
  uint32_t probs_phase_ = 0;
};

}  // namespace softfuse::sm90::wide
