// What the wide kernels of both passes share: their stages, how those are filled, and the weights'
// way through the workspace.
//
//   barrier     signalled by                                  awaited by
//   work ring   the first block's scheduler                   every loader and consumer warp
//   stage ring  the loaders of the same rows or columns       the consumers
//   weighed     the consumer warps of the same rows           the loader
#pragma once

#include <array>
#include <type_traits>

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/ptx/numbers.cuh"
#include "arch/sm90/attention/shapes.h"
#include "arch/sm90/attention_wide/cluster_shape.h"
#include "arch/sm90/tile/store.cuh"
#include "arch/sm90/tile/work_queue.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kStages = 4;
inline constexpr int kConsumerWarps = 2 * hw::kWarpgroupWarps;
inline constexpr int kConsumerThreads = kConsumerWarps * hw::kWarpThreads;
enum ConsumerBarrier : int { kSplitBarrier = 1, kTableBarrier };
// The weights of a block's rows for one step of keys.
inline constexpr int kStepBytes = kBlockRows * kPanelRowBytes;

template <Arithmetic kArithmetic, int kColumns>
struct StageConfig {
  static constexpr bool kSplitsFloats = kArithmetic == Arithmetic::kFp32;
  static constexpr bool kIsFloat = kSplitsFloats || kArithmetic == Arithmetic::kTf32;
  using Given = OperandOf<kArithmetic>;

  static constexpr int kOwnColumns = kColumns;
  static constexpr int kOwnBlocks = kOwnColumns / kBlockKeys;
  static constexpr int kStepDepth = kPanelRowBytes / sizeof(Given);
  static constexpr int kBlockSteps = kBlockKeys / kStepDepth;
  static constexpr int kWorkSlots = 2;
  static constexpr bool kTransposesScores = false;
  using Staging = tile::TmaStaging<Given, kStepDepth>;
};

// Queries and keys, or weights and values. Weights have no swizzle.
template <class Config>
struct Stage {
  using Given = typename Config::Given;

  tile::SharedTile<Given, kBoxRows, Config::kStepDepth> left[kBlockRows / kBoxRows];
  union {
    tile::SharedTile<Given, Config::kOwnColumns, Config::kStepDepth> keys;
    tile::SharedTile<Given, Config::kStepDepth, Config::kOwnColumns> values;
  };
};

template <class Config>
struct Stages {
  SOFTFUSE_DEVICE void init_stages(const Crew& crew) {
    stage_ring.init((crew.down + crew.across - 1) * kConsumerWarps);
    weighed.init(crew.across * kConsumerWarps);
  }

  Stage<Config> stages[kStages];
  std::array<typename Config::Staging, Config::kIsFloat ? 0 : kConsumerWarps> staging;
  std::array<Stage<Config>, Config::kSplitsFloats ? 2 : 0> low_parts;
  tile::Ring<kStages> stage_ring;
  hw::Barrier weighed;
};

// What follows from a block's index. Calls are made by whole warps.
template <class Config>
struct Place : Seat {
  SOFTFUSE_DEVICE explicit Place(const CrewMemory& memory)
      : Seat(memory.crew, blockIdx.x & (memory.crew.size() - 1)), memory(memory) {}

  SOFTFUSE_DEVICE std::byte* weights_of(int block) const {
    return memory.weights + (blockIdx.x >> (memory.crew.across - 1)) * memory.weight_bytes +
           block * Config::kBlockSteps * kStepBytes;
  }

  // Stores a consumer warp's rows of a block, or some of their elements. `pair(i)` gives two of the
  // thread's, as floats or already packed.
  template <class Pair>
  SOFTFUSE_DEVICE void store_weights(int block, int warp, uint64_t policy, Pair pair,
                                     Range elements = {0, kBlockKeys / 2}) const {
    constexpr int kBytes = sizeof(typename Config::Given);
    std::byte* const first =
        weights_of(block) + plain_offset(warp * kWarpRows + fragment_row(hw::lane(), 0),
                                         fragment_first_column(hw::lane()) * kBytes);
#pragma unroll
    for (int i = elements.begin; i < elements.end; i += 2) {
      const int column = element_column(i);
      hw::store_global(first + column / Config::kStepDepth * kStepBytes +
                           plain_offset(8 * element_row(i), column % Config::kStepDepth * kBytes),
                       as_stored(pair(i)), policy);
    }
  }

  static SOFTFUSE_DEVICE uint32_t as_stored(uint32_t packed) { return packed; }
  static SOFTFUSE_DEVICE auto as_stored(float2 pair) {
    if constexpr (Config::kSplitsFloats) {
      return bits_as<uint2>(pair);
    } else if constexpr (Config::kIsFloat) {
      return uint2{hw::round_to_tf32(pair.x), hw::round_to_tf32(pair.y)};
    } else {
      return hw::pack<typename Config::Given>(pair.x, pair.y);
    }
  }

  // The loaders may then read them.
  SOFTFUSE_DEVICE void publish_weights(Stages<Config>& shared) const {
    hw::publish_global_writes();
    __syncwarp();
    if ((same_rows >> hw::lane() & 1) != 0) hw::arrive_in_block(shared.weighed, hw::lane());
    __syncwarp();
  }

  const CrewMemory& memory;
};

// L2 can hold every crew's weights only if they are few.
SOFTFUSE_DEVICE uint64_t weight_policy(int blocks) {
  constexpr int kMostCachedBlocks = 16;
  return hw::cache_policy(blocks <= kMostCachedBlocks ? hw::Reuse::kOften : hw::Reuse::kOnce);
}

// A tensor, and how long L2 should keep it.
struct Feed {
  const CUtensorMap& map;
  uint64_t policy;
};

// One warp, which loads its block's share of what the crew has in common.
template <class Config>
class StageFiller {
 public:
  SOFTFUSE_DEVICE StageFiller(const CrewMemory& memory, Stages<Config>& shared)
      : shared_(shared), seat_(memory) {}

  SOFTFUSE_DEVICE const Place<Config>& seat() const { return seat_; }

  // `rows` starts at this block's, and one box of them is `box_tokens`.
  SOFTFUSE_DEVICE void load_for_scores(Feed left, tile::RowRun rows, int box_tokens, Feed right,
                                       const tile::RowRun (&blocks)[Config::kOwnBlocks],
                                       int depth) {
    constexpr int kBlockBoxes = kBlockKeys / kBoxRows;
#pragma unroll 1
    for (int column = 0; column < depth; column += Config::kStepDepth) {
      fill([&](Stage<Config>& stage, hw::Barrier& filled) {
#pragma unroll
        for (int box = 0; box < kBlockRows / kBoxRows; ++box) {
          if ((box & (crew().across - 1)) != seat_.column) continue;
          hw::load_box_for(seat_.same_rows, left.map, rows.after(box * box_tokens).origin(column),
                           stage.left[box].address(), filled, left.policy);
        }
#pragma unroll
        for (int box = 0; box < Config::kOwnColumns / kBoxRows; ++box) {
          if ((box & (crew().down - 1)) != seat_.row) continue;
          const tile::RowRun run = blocks[box / kBlockBoxes].after(box % kBlockBoxes * kBoxRows);
          hw::load_box_for(seat_.same_columns, right.map, run.origin(column),
                           stage.keys.panel_address(0, box * kBoxRows), filled, right.policy);
        }
      });
    }
  }

  SOFTFUSE_DEVICE void await_weights() {
    shared_.weighed.wait_or_trap(weighings_ & 1);
    ++weighings_;
    hw::publish_global_writes();
  }

  SOFTFUSE_DEVICE void load_for_values(int block, uint64_t weight_policy, Feed right,
                                       tile::RowRun rows, int part, int first_step = 0) {
#pragma unroll 1
    for (int step = first_step; step < Config::kBlockSteps; ++step) {
      fill([&](Stage<Config>& stage, hw::Barrier& filled) {
        const int share = kStepBytes >> (crew().across - 1);
        hw::load_bytes_for(seat_.same_rows,
                           seat_.weights_of(block) + step * kStepBytes + seat_.column * share,
                           share, stage.left[seat_.column].address(), filled, weight_policy);
#pragma unroll
        for (int panel = 0; panel < stage.values.kPanels; ++panel) {
          if ((panel & (crew().down - 1)) != seat_.row) continue;
          const int column = part * Config::kOwnColumns + panel * stage.values.kPanelColumns;
          hw::load_box_for(seat_.same_columns, right.map,
                           rows.after(step * Config::kStepDepth).origin(column),
                           stage.values.panel_address(panel, 0), filled, right.policy);
        }
      });
    }
  }

 private:
  SOFTFUSE_DEVICE const Crew& crew() const { return seat_.memory.crew; }

  // Calls `load(stage, filled)` in one lane.
  template <class Load>
  SOFTFUSE_DEVICE void fill(Load load) {
    hw::Barrier& filled = shared_.stage_ring.claim(place_);
    if (hw::elect_lane()) {
      filled.arrive_and_expect(sizeof(Stage<Config>));
      load(shared_.stages[place_.slot], filled);
    }
    __syncwarp();
    place_.advance();
  }

  Stages<Config>& shared_;
  Place<Config> seat_;
  tile::Cursor<kStages> place_;
  uint32_t weighings_ = 0;
};

}  // namespace softfuse::sm90::wide
