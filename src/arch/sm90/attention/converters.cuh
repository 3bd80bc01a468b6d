// The two warps that stand between the producer and the consumers, where tensor cores cannot take
// the keys or values as they are stored.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

// Of keys or of values.
template <bool kForKeys>
SOFTFUSE_DEVICE auto& pick(auto& keys, auto& values) {
  if constexpr (kForKeys) {
    return keys;
  } else {
    return values;
  }
}

// `convert(state, blocks before)` makes that stage of the pipeline ready.
template <class Config, int kStages>
SOFTFUSE_DEVICE void convert_blocks(SharedStorage<Config>& shared,
                                    tile::Pipeline<kStages>& pipeline, auto convert) {
  uint32_t done = 0;
  shared.scheduler.for_each_work([&](const WorkTile& work) {
    for (const uint32_t end = done + ptx::uniform(work.blocks.count); done != end; ++done) {
      const auto state = tile::PipelineState<kStages>::after(done);
      convert(state, done);
      ptx::fence_proxy_async();
      __syncwarp();
      if (ptx::elect_one()) pipeline.full_barrier(state).arrive();
      __syncwarp();
    }
  });
}

template <class Config>
SOFTFUSE_DEVICE void transpose_values(SharedStorage<Config>& shared, int warp) {
  convert_blocks(shared, shared.value_pipeline, [&](auto state, uint32_t) {
    shared.values_landed[state.index].wait(state.phase);
#pragma unroll 1
    for (int square = warp; square < Config::ValueTile::kSquares; square += kTransposers) {
      shared.values[state.index].transpose(square);
    }
  });
}

template <bool kForKeys, class Config>
SOFTFUSE_DEVICE void widen_fp8(SharedStorage<Config>& shared, DType dtype) {
  auto& pipeline = pick<kForKeys>(shared.key_pipeline, shared.value_pipeline);
  auto& fp8_pipeline = shared.fp8.pipelines[kForKeys];
  constexpr int kChunks = Config::kBlockKeys / Config::kShape.fp8_keys;
  convert_blocks(shared, pipeline, [&](auto state, uint32_t blocks) {
    auto& wide = pick<kForKeys>(shared.keys, shared.values)[state.index];
    pipeline.acquire(state);
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = chunk * Config::kShape.fp8_keys;
      const auto fp8_state =
          tile::PipelineState<Config::kShape.fp8_stages>::after(blocks * kChunks + chunk);
      const auto& fp8 = pick<kForKeys>(shared.fp8.keys, shared.fp8.values)[fp8_state.index];
      fp8_pipeline.wait(fp8_state);
      dtype == DType::kFloat8E4M3 ? fp8.template widen<Float8E4M3>(wide, row)
                                  : fp8.template widen<Float8E5M2>(wide, row);
      __syncwarp();
      fp8_pipeline.release(fp8_state);
      __syncwarp();
    }
  });
}

}  // namespace softfuse::sm90
