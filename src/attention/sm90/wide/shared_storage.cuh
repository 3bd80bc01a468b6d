// The wide kernel's constants, and the shared memory through which its warps talk.
//
//   barrier     signalled by                                  awaited by
//   work ring   the first block's scheduler                   every loader and consumer warp
//   stage ring  the loaders of the same rows or columns       the consumers
//   mail        the same warp of the block beside             a consumer warp
//   weighed     the consumer warps of the same rows           the loader
#pragma once

#include <array>
#include <type_traits>

#include "attention/sm90/assignment.cuh"
#include "attention/sm90/wide/params.h"
#include "cuda/hw/cluster.cuh"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/store.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kStages = 4;
inline constexpr int kConsumerWarps = 2 * hw::kWarpgroupWarps;
inline constexpr int kConsumerThreads = kConsumerWarps * hw::kWarpThreads;
enum ConsumerBarrier : int { kSplitBarrier = 1, kTableBarrier };
// The weights of a block's rows for one step of keys.
inline constexpr int kStepBytes = kBlockRows * kPanelRowBytes;

template <Arithmetic kArithmetic, Scores kScores_>
struct Config {
  static constexpr bool kSplitsFloats = kArithmetic == Arithmetic::kFp32;
  static constexpr bool kIsFloat = kSplitsFloats || kArithmetic == Arithmetic::kTf32;
  using Given = std::conditional_t<
      kIsFloat, float, std::conditional_t<kArithmetic == Arithmetic::kFloat16, Float16, BFloat16>>;

  static constexpr int kOwnColumns = columns_for(kArithmetic);
  static constexpr int kOwnBlocks = kOwnColumns / wide::kBlockKeys;
  static constexpr int kStepDepth = kPanelRowBytes / sizeof(Given);
  static constexpr int kBlockSteps = wide::kBlockKeys / kStepDepth;

  // For the scheduler, the rows and the epilogue, which the fused kernel has too.
  static constexpr Source kSource = Source::kTensor;
  static constexpr Scores kScores = kScores_;
  static constexpr bool kIsPaged = false;
  static constexpr int kBlockKeys = wide::kBlockKeys;
  static constexpr int kRowGroups = 1;
  static constexpr int kWorkSlots = 2;
  using Staging = tile::Staging<Given, kStepDepth>;
  static SOFTFUSE_DEVICE int first_key_of(Range block) { return block.end - kBlockKeys; }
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

// Two numbers for each quad of a warp.
struct Mailbox {
  uint4 quads[hw::kWarpThreads / 4];
  hw::Barrier filled;
};

// A row's result is own x this segment's sums + earlier x those that were set aside.
struct alignas(16) RowOutcome {
  Shares shares;
  const float* earlier;
  std::byte* destination;  // Null if the row is not real
};

template <class Config>
struct SharedStorage {
  SOFTFUSE_DEVICE void init_barriers(const Crew& crew) {
    crew_size = crew.size();
    work_ring.init(crew.size() * (kConsumerWarps + 1));
    wants_work.init(1);
    stage_ring.init((crew.down + crew.across - 1) * kConsumerWarps);
    weighed.init(crew.across * kConsumerWarps);
    for (auto& boxes : mail) {
      for (Mailbox& box : boxes) box.filled.init(hw::kWarpThreads / 4);
    }
    hw::publish_barriers();
  }

  SOFTFUSE_DEVICE void announce(tile::Cursor<Config::kWorkSlots> place) {
    hw::publish_shared_writes();
    for (int rank = 1; rank < crew_size; ++rank) {
      hw::copy_to_block(work[place.slot], work_ring.filled(place), rank);
    }
    work_ring.filled(place).arrive();
  }

  // By a whole warp. Calls `use(work)` until there is no more.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_work(Use use) {
    for (tile::Cursor<Config::kWorkSlots> place;; place.advance()) {
      work_ring.wait(place);
      if (hw::uniform(work[place.slot].blocks) == 0) return;
      use(work[place.slot]);
      __syncwarp();
      if (hw::elect_lane()) hw::arrive_in_block(work_ring.emptied(place), 0);
      __syncwarp();
    }
  }

  Stage<Config> stages[kStages];
  std::array<typename Config::Staging, Config::kIsFloat ? 0 : kConsumerWarps> staging;
  std::array<Stage<Config>, Config::kSplitsFloats ? 2 : 0> low_parts;
  // What the weights of a row's earlier rounds are multiplied by when each round begins.
  float rescales[kMostRounds][kBlockRows];
  RowOutcome outcomes[Config::kIsFloat ? kBlockRows : 1];
  Mailbox mail[kConsumerWarps][2];
  Assignment work[Config::kWorkSlots];

  tile::Ring<kStages> stage_ring;
  tile::Ring<Config::kWorkSlots> work_ring;
  hw::Barrier wants_work;
  hw::Barrier weighed;
  int crew_size;
};

// L2 can hold every crew's weights only if the keys are few.
SOFTFUSE_DEVICE uint64_t weight_policy(const Work& work) {
  constexpr int kMostCachedBlocks = 16;
  return hw::cache_policy(work.blocks <= kMostCachedBlocks ? hw::Reuse::kOften : hw::Reuse::kOnce);
}

// What follows from a block's index.
struct Place : Seat {
  SOFTFUSE_DEVICE explicit Place(const Params& params)
      : Seat(params.crew, blockIdx.x & (params.crew.size() - 1)) {}

  static SOFTFUSE_DEVICE std::byte* weights(const Params& params) {
    return params.weights + (blockIdx.x >> (params.crew.across - 1)) * params.weight_bytes;
  }
};

}  // namespace softfuse::sm90::wide
