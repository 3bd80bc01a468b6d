// Finds each channel's mean and factor, from an even sample of a sequence's keys and queries.
//
// Any mean and factor leave the scores as they are, so a sample is enough. Good ones spread the
// values of q and k over all of their 8 bits.
#include "arch/cuda/team.cuh"
#include "arch/sm90/attention_8bit/numbers.cuh"
#include "arch/sm90/attention_8bit/params.h"

namespace softfuse::sm90::eight_bit {
namespace {

constexpr int kSamples = 128;
constexpr int kWarps = 16;
constexpr int kWarpSamples = kSamples / kWarps;
constexpr int kLaneChannels = 8;
constexpr int kChannels = kLaneChannels * ptx::kWarpThreads;

// A warp's rows.
template <class Stored>
class Samples {
 public:
  // `row_of(sample)` is null where there is none.
  SOFTFUSE_DEVICE Samples(int columns, auto row_of) {
#pragma unroll
    for (int i = 0; i < kWarpSamples; ++i) {
      const std::byte* const row = row_of(threadIdx.x / ptx::kWarpThreads * kWarpSamples + i);
      exists_[i] = row != nullptr;
      rows_[i].load(row, ptx::lane() * kLaneChannels, exists_[i] ? columns : 0);
    }
  }

  // Calls `use(channel of the lane, value, the row's largest size)`, and returns the count of rows.
  // It passes over those that could overflow a sum.
  SOFTFUSE_DEVICE int for_each(auto use) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWarpSamples; ++i) {
      LargestSize largest;
      for (int own = 0; own < kLaneChannels; ++own) largest.add(rows_[i][own]);
      largest.bits = __reduce_max_sync(ptx::kAllLanes, largest.bits);
      if (!exists_[i] || !(largest.value() < 0x1p100F)) continue;
      for (int own = 0; own < kLaneChannels; ++own) use(own, rows_[i][own], largest.value());
      ++count;
    }
    return count;
  }

 private:
  Run<Stored, kLaneChannels> rows_[kWarpSamples];
  bool exists_[kWarpSamples];
};

using LaneValues = float[kLaneChannels];

// Gives every warp the sums over all warps.
SOFTFUSE_DEVICE void sum_over_warps(LaneValues& values) {
  __shared__ float parts[kWarps + 1][kChannels];
  for (int own = 0; own < kLaneChannels; ++own)
    parts[threadIdx.x / ptx::kWarpThreads][own * ptx::kWarpThreads + ptx::lane()] = values[own];
  __syncthreads();
  if (threadIdx.x < kChannels) {
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp][threadIdx.x];
    parts[kWarps][threadIdx.x] = sum;
  }
  __syncthreads();
  for (int own = 0; own < kLaneChannels; ++own)
    values[own] = parts[kWarps][own * ptx::kWarpThreads + ptx::lane()];
}

// As a multiple of the usual channel's, plus 1. So only wide channels are narrowed: one that is
// flat in the sample may not be in every key.
SOFTFUSE_DEVICE void make_relative(LaneValues& spreads, int columns) {
  sum_over_warps(spreads);
  float total = 0;
  for (const float spread : spreads) total += spread;
  const float usual = sum_over(cuda::Warp{}, total) / static_cast<float>(columns);
  for (float& spread : spreads) spread = spread / fmaxf(usual, FLT_MIN) + 1;
}

// A CTA for each sequence and KV head.
template <class Stored>
__global__ __launch_bounds__(kWarps* ptx::kWarpThreads) void measure_channels(
    const __grid_constant__ QuantiseParams params) {
  const AttentionProblem& problem = params.problem;
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();
  const int kv_head = blockIdx.x % problem.kv_heads;
  const Sequence sequence = params.sequence_at(blockIdx.x / problem.kv_heads);
  const int outer = problem.batch.outer_index(sequence);
  const auto spread = [](int sample, int count) {
    return static_cast<int>(int64_t{sample} * count / kSamples);
  };
  const Samples<Stored> keys(problem.dim, [&](int sample) {
    const int first = problem.mask.band.first_live_key(sequence);
    const int key = first + spread(sample, sequence.keys.size() - first);
    return params.is_live(sequence, kv_head, key)
               ? problem.k.at(outer, sequence.keys.begin + key, kv_head)
               : nullptr;
  });
  const Samples<Stored> queries(problem.dim, [&](int sample) {
    const int token = sequence.queries.begin + spread(sample, sequence.queries.size());
    const int head = kv_head * problem.group() + sample % problem.group();
    return sequence.queries.is_empty() ? nullptr : problem.q.at(outer, token, head);
  });

  // Each query counts the same, since one that is padding may hold anything.
  LaneValues of_queries{};
  queries.for_each([&](int own, float value, float largest) {
    of_queries[own] += __fdividef(fabsf(value), largest);
  });
  make_relative(of_queries, problem.dim);

  LaneValues means{};
  const int own_count = keys.for_each([&](int own, float value, float) { means[own] += value; });
  const int count = __syncthreads_count(ptx::lane() < own_count);
  sum_over_warps(means);
  for (float& mean : means) mean /= static_cast<float>(max(count, 1));

  LaneValues of_keys{};
  keys.for_each([&](int own, float value, float) { of_keys[own] += fabsf(value - means[own]); });
  make_relative(of_keys, problem.dim);

  if (threadIdx.x * kLaneChannels >= params.blocks.dim) return;
  Channel* const channels = params.channels_of(problem, blockIdx.x / problem.kv_heads, kv_head);
  for (int own = 0; own < kLaneChannels; ++own)
    channels[threadIdx.x * kLaneChannels + own] = {means[own],
                                                   sqrtf(of_keys[own] / of_queries[own])};
}

}  // namespace

void launch_measure_channels(const QuantiseParams& params, void* stream) {
  const AttentionProblem& problem = params.problem;
  with_half_type(problem.q.dtype, [&](auto type) {
    cuda::launch<measure_channels<decltype(type)>>(
        {problem.batch.size() * problem.kv_heads, kWarps * ptx::kWarpThreads, stream}, params);
  });
}

}  // namespace softfuse::sm90::eight_bit
