// A consumer warpgroup's two GEMMs. Each call takes one stage or more, and adds to its result.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/attention_wide/stages.cuh"
#include "arch/sm90/gemm/mainloop.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::sm90::wide {

// TF32 GEMMs cannot transpose an operand in shared memory. So floats compute the output's
// transpose, with the values as the A operand, in registers. A warp has a panel's 32 columns, and a
// thread four neighbours of them: one for each of its rows of two accumulators.
template <class Config>
struct TransposedSums {
  static constexpr int kQueries = Config::kOwnColumns / 2;
  static constexpr int kPanels = Config::kOwnColumns / Config::kStepDepth;

  static SOFTFUSE_DEVICE int first_query(int warp) { return warp / kPanels * kQueries; }
  // In this order, a load's lanes reach different banks.
  static SOFTFUSE_DEVICE int first_column(int warp) {
    const unsigned quad = ptx::opaque(ptx::lane()) / 4U;
    return warp % kPanels * Config::kStepDepth + quad % 2 * 16 + quad / 2 * 4;
  }

  // Calls `use(query, four columns)`. Queries count from the warp's first.
  SOFTFUSE_DEVICE void for_each_query(auto use) {
    const int first = fragment_first_column(ptx::opaque(ptx::lane()));
#pragma unroll
    for (int i = 0; i < halves[0].kCount; ++i) {
      if (element_row(i) == 1) continue;
      float* const places[] = {&halves[0].values[i], &halves[0].values[i + 2], &halves[1].values[i],
                               &halves[1].values[i + 2]};
      float columns[] = {*places[0], *places[1], *places[2], *places[3]};
      use(first + element_column(i), columns);
#pragma unroll
      for (int column = 0; column < 4; ++column) *places[column] = columns[column];
    }
  }

  // `row_address(query)` is where the query's row starts, or null to skip it. `count` columns exist
  // from the thread's first.
  SOFTFUSE_DEVICE void store(int column, int count, bool is_vectorized, int64_t stride_bytes,
                             auto row_address) {
    if (is_vectorized) {
      return for_each_query([&](int query, float(&sums)[4]) {
        auto* const row = reinterpret_cast<float*>(row_address(query));
        if (row != nullptr) __stcs(reinterpret_cast<float4*>(row + column), bits_as<float4>(sums));
      });
    }
    for_each_query([&](int query, float(&sums)[4]) {
      std::byte* const row = row_address(query);
      for (int i = 0; i < 4; ++i) {
        if (row != nullptr && i < count)
          __stcs(reinterpret_cast<float*>(row + (column + i) * stride_bytes), sums[i]);
      }
    });
  }

  tile::Accumulator<kQueries> halves[2];
};

template <class Config>
class Gemms {
 public:
  using Sums = tile::Accumulator<Config::kOwnColumns>;
  using Accum = std::conditional_t<Config::kIsFloat, TransposedSums<Config>, Sums>;

  SOFTFUSE_DEVICE Gemms(Stages<Config>& shared, const CtaCoord& coord, int warp)
      : shared_(shared),
        warp_(warp),
        loop_(shared.stage_pipeline, coord.same_rows | coord.same_columns) {}

  static constexpr int kOverlappedParts = 4;

  // Calls `overlapped(index)` once for each index, if it can while GEMMs run.
  SOFTFUSE_DEVICE void add_scores(Sums& scores, int steps, auto overlapped) {
    const auto run_overlapped = [&](int begin, int end) {
#pragma unroll
      for (int index = 0; index < kOverlappedParts; ++index) {
        if (begin <= index && index < end) overlapped(index);
      }
    };
    if constexpr (Config::kSplitsFloats) {
      run_overlapped(0, kOverlappedParts);
      add_split_scores(scores, steps);
    } else {
      int step = 0;
      stream(scores, steps, [&](const Stage<Config>& stage) {
        start_scores(scores, stage, stage, true);
        ptx::wgmma_commit();
        run_overlapped(step, step + 1 < steps ? step + 1 : kOverlappedParts);
        ++step;
      });
    }
  }

  SOFTFUSE_DEVICE void add_values(Sums& accum, int steps) {
    stream(accum, steps, [&](const Stage<Config>& stage) {
      const auto probs = ptx::MatrixDescriptor::of_plain(stage.left[warpgroup()].address());
      const auto values = stage.values.operand();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        ptx::Wgmma<Input, Config::kOwnColumns, true>::issue(
            accum.values, probs + plain_offset(0, slice * kSliceBytes),
            values.rows_from(slice * kSliceDepth), true);
      }
      ptx::wgmma_commit();
    });
  }

  SOFTFUSE_DEVICE void add_values(TransposedSums<Config>& accum, int steps) {
    if constexpr (Config::kSplitsFloats) {
      add_split_values(accum, steps);
    } else {
      add_tf32_values(accum, steps);
    }
  }

 private:
  using Input = typename Config::Input;
  // What one instruction takes of a step's depth.
  static constexpr int kSliceBytes = 32;
  static constexpr int kSliceDepth = kSliceBytes / sizeof(Input);
  static constexpr int kSlices = kPanelRowBytes / kSliceBytes;

  struct Values {
    uint32_t words[kSlices][2][4];
  };

  SOFTFUSE_DEVICE int warpgroup() const { return warp_ / ptx::kWarpgroupWarps; }

  SOFTFUSE_DEVICE void stream(Sums& sums, int steps, auto start) {
    __builtin_assume(steps > 0);
    ptx::fence_operand(sums.values);
    loop_.stream(steps, [&](int index) {
      ptx::wgmma_fence();
      start(shared_.stages[index]);
    });
    tile::finish<0>(sums);
    loop_.release(true);
  }

  SOFTFUSE_DEVICE void start_scores(Sums& scores, const Stage<Config>& q_stage,
                                    const Stage<Config>& k_stage, bool add) const {
    const auto queries = q_stage.left[warpgroup()].operand();
    const auto keys = k_stage.keys.operand();
#pragma unroll
    for (int k = 0; k < Config::kStepDepth; k += kSliceDepth) {
      ptx::Wgmma<Input, Config::kOwnColumns, false>::issue(scores.values, queries.columns_from(k),
                                                           keys.columns_from(k), add || k > 0);
    }
  }

  SOFTFUSE_DEVICE Values load_values(const Stage<Config>& stage) const {
    const int byte = TransposedSums<Config>::first_column(warp_) * sizeof(float);
    Values values;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint32_t first = stage.values.address() +
                             swizzled_offset(Config::kStepDepth, ptx::lane() % 4 + 4 * side, byte);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint4 row = ptx::load_shared(first + slice * kSwizzleAtomBytes);
        values.words[slice][0][2 * side] = row.x;
        values.words[slice][0][2 * side + 1] = row.y;
        values.words[slice][1][2 * side] = row.z;
        values.words[slice][1][2 * side + 1] = row.w;
      }
    }
    return values;
  }

  SOFTFUSE_DEVICE void start_values(TransposedSums<Config>& accum, const Values& values,
                                    const Stage<Config>& p_stage, bool add) const {
    const auto probs = ptx::MatrixDescriptor::of_plain(
        p_stage.left[accum.first_query(warp_) / kBoxRows].address());
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::Wgmma<float, TransposedSums<Config>::kQueries, false>::issue(
            accum.halves[half].values, values.words[slice][half],
            probs + plain_offset(0, slice * kSliceBytes), add || slice > 0);
      }
    }
  }

  static SOFTFUSE_DEVICE void finish(TransposedSums<Config>& sums) {
    tile::finish<0>(sums.halves[0]);
    ptx::fence_operand(sums.halves[1].values);
  }

  // While one warpgroup loads its values, the other has the tensor cores.
  SOFTFUSE_DEVICE void add_tf32_values(TransposedSums<Config>& accum, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage<Config>& stage = shared_.stages[loop_.await()];
      const Values values = load_values(stage);
      tile::prepare(accum.halves[0], accum.halves[1]);
      start_values(accum, values, stage, true);
      ptx::wgmma_commit();
      finish(accum);
      loop_.hold();
      loop_.release(true);
    }
  }

  // Full float32 takes three GEMMs: the tensor cores see only a number's high part, so its low part
  // is given to them as well. They also truncate their sums, so each step has a sum of its own.

  static SOFTFUSE_DEVICE uint32_t low_part(uint32_t word) {
    return bits_as<uint32_t>(bits_as<float>(word) - bits_as<float>(word & 0xFFFFE000));
  }

  // Both warpgroups share the splitting of a stage's first `kBytes`, while the last step's GEMMs
  // run. `finish()` ends those, and `start(stage, low parts)` begins the next.
  template <int kBytes>
  SOFTFUSE_DEVICE void stream_split(int steps, auto finish, auto start) {
    __builtin_assume(steps > 0);
    constexpr int kLapBytes = kConsumerThreads * ptx::kCopyBytes;
    constexpr int kLaps = 4;  // At a time
    const int own_byte = ptx::opaque(warp_ * ptx::kWarpThreads + ptx::lane()) * ptx::kCopyBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int index = loop_.await();
      const Stage<Config>& stage = shared_.stages[index];
      const Stage<Config>& low = shared_.low_parts[index % 2];
#pragma unroll
      for (int done = 0; done < kBytes; done += kLaps * kLapBytes) {
        const int first = done + own_byte;
        uint4 vecs[kLaps];
#pragma unroll
        for (int lap = 0; lap < kLaps; ++lap) {
          vecs[lap] = ptx::load_shared(ptx::shared_address(&stage) + first + lap * kLapBytes);
        }
#pragma unroll
        for (int lap = 0; lap < kLaps; ++lap) {
          const auto [x, y, z, w] = vecs[lap];
          ptx::store_shared(ptx::shared_address(&low) + first + lap * kLapBytes,
                            {low_part(x), low_part(y), low_part(z), low_part(w)});
        }
      }
      ptx::fence_proxy_async();
      finish();
      loop_.release(step > 0);
      ptx::bar_sync<kConsumerThreads>(kSplitBarrier);
      start(stage, low);
      ptx::wgmma_commit();
      loop_.hold();
    }
    finish();
    loop_.release(true);
  }

  SOFTFUSE_DEVICE void add_split_scores(Sums& scores, int steps) {
    Sums part = {};
    stream_split<sizeof(Stage<Config>)>(
        steps,
        [&] {
          tile::finish<0>(part);
          scores.add(part);
        },
        [&](const Stage<Config>& stage, const Stage<Config>& low) {
          tile::prepare(part);
          // The queries' low parts go first on either side, so that both passes get the same bits.
          constexpr bool kSwaps = Config::kTransposesScores;
          start_scores(part, kSwaps ? stage : low, kSwaps ? low : stage, false);
          start_scores(part, kSwaps ? low : stage, kSwaps ? stage : low, true);
          start_scores(part, stage, stage, true);
        });
  }

  SOFTFUSE_DEVICE void add_split_values(TransposedSums<Config>& accum, int steps) {
    TransposedSums<Config> part = {};
    stream_split<kStepBytes>(
        steps,
        [&] {
          finish(part);
          accum.halves[0].add(part.halves[0]);
          accum.halves[1].add(part.halves[1]);
        },
        [&](const Stage<Config>& stage, const Stage<Config>& low) {
          const Values values = load_values(stage);
          Values low_values;
#pragma unroll
          for (int i = 0; i < kSlices * 8; ++i) {
            low_values.words[i / 8][i / 4 % 2][i % 4] =
                low_part(values.words[i / 8][i / 4 % 2][i % 4]);
          }
          tile::prepare(part.halves[0], part.halves[1]);
          start_values(part, values, low, false);
          start_values(part, low_values, stage, true);
          start_values(part, values, stage, true);
        });
  }

  Stages<Config>& shared_;
  int warp_;
  gemm::Mainloop<kStages> loop_;
};

}  // namespace softfuse::sm90::wide
