// The KV source for an FP8 cache. Warp 2 loads its rows into a pipeline of their own, and warps 0
// and 1 widen the keys and the values.
#pragma once

#include "arch/sm90/attention/sources/pages.cuh"

namespace softfuse::sm90 {

struct Fp8PageSource : KvSource, PagedKv {
  // One instruction widens two FP8 values to float16, but it takes four to get bfloat16.
  template <class Input>
  using Operand = Float16;
  static constexpr bool kWidens = true;
  static constexpr int kKvBytes = 1;
  static constexpr bool kHasScales = true;

  template <class Config>
  struct Storage {
    static constexpr ForwardShape kShape = Config::kShape;

    SOFTFUSE_DEVICE void init_barriers() {
      for (auto& pipeline : pipelines) pipeline.init(1);
    }

    tile::Fp8Tile<kShape.fp8_keys, kShape.dim> keys[kShape.fp8_stages];
    tile::Fp8Tile<kShape.fp8_keys, kShape.dim_v> values[kShape.fp8_stages];
    tile::Pipeline<kShape.fp8_stages> pipelines[2];
    Places places[2];
  };

  static SOFTFUSE_DEVICE void produce(auto producer) {
    producer.params.pages_take_offsets ? load<true>(producer) : load<false>(producer);
  }

  // Chunks alternate, so that neither pipeline has free stages while the warp waits for the other.
  template <bool kListsRows, class Config>
  static SOFTFUSE_DEVICE void load(Producer<Config>& producer) {
    auto& fp8 = producer.shared.kv;
    PageProducer keys(producer.params, producer.shared, true, fp8.keys);
    PageProducer values(producer.params, producer.shared, false, fp8.values);
    tile::PipelineState<Config::kShape.fp8_stages> state;
    producer.for_each_tile([&](const WorkTile& work) {
#pragma unroll 1
      for (int chunk = 0, end = keys.count_chunks(work); chunk < end; ++chunk, state.advance()) {
        keys.template load_chunk<kListsRows>(work, chunk, end, fp8.pipelines[true].place(state));
        if (chunk == 0) producer.load_queries(work);
        values.template load_chunk<kListsRows>(work, chunk, end, fp8.pipelines[false].place(state));
      }
    });
    ptx::cp_async_wait_all();
  }

  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, auto& shared, int warp) {
    const DType dtype = params.problem.k.dtype;
    auto& fp8 = shared.kv;
    warp == 0
        ? widen(shared, dtype, fp8.keys, fp8.pipelines[true], shared.keys, shared.key_pipeline)
        : widen(shared, dtype, fp8.values, fp8.pipelines[false], shared.values,
                shared.value_pipeline);
  }

  template <class Config>
  static SOFTFUSE_DEVICE void widen(SharedStorage<Config>& shared, DType dtype, auto& chunks,
                                    auto& fp8_pipeline, auto& tiles, auto& pipeline) {
    constexpr int kChunks = Config::kBlockKeys / Config::kShape.fp8_keys;
    convert_blocks(shared, pipeline, [&](auto state, uint32_t blocks) {
      auto& wide = tiles[state.index];
      pipeline.acquire(state);
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int row = chunk * Config::kShape.fp8_keys;
        const auto fp8_state =
            tile::PipelineState<Config::kShape.fp8_stages>::after(blocks * kChunks + chunk);
        const auto& fp8 = chunks[fp8_state.index];
        fp8_pipeline.wait(fp8_state);
        dtype == DType::kFloat8E4M3 ? fp8.template widen<Float8E4M3>(wide, row)
                                    : fp8.template widen<Float8E5M2>(wide, row);
        __syncwarp();
        fp8_pipeline.release(fp8_state);
        __syncwarp();
      }
    });
  }
};

}  // namespace softfuse::sm90
