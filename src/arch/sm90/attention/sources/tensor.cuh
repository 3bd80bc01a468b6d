// The KV sources for dense and packed tensors, whose blocks warp 2 loads through TMA.
#pragma once

#include "arch/sm90/attention/producer.cuh"

namespace softfuse::sm90 {

struct TensorSource : KvSource, TensorKv {
  static constexpr int kWarps = 1;

  template <class Config>
  static SOFTFUSE_DEVICE void produce(Producer<Config> producer) {
    ptx::prefetch_tensormap(producer.params.keys);
    ptx::prefetch_tensormap(producer.params.values);
    producer.for_each_tile([&](const WorkTile& work) { load_blocks(producer, work); });
  }

  template <class Config>
  static SOFTFUSE_DEVICE void load_blocks(Producer<Config>& producer, const WorkTile& work) {
    auto& [params, shared, states] = producer;
    const int first = work.blocks.count - 1;
    const int notice = min(first, Config::blocks_ahead(work) - 1);
    for (int block = first; block >= 0; --block) {
      if (block == notice && ptx::elect_one()) shared.scheduler.request();
      tile::RowRun runs[Config::kBlockParts];
      for (int part = 0; part < Config::kBlockParts; ++part) {
        Range keys = work.blocks.keys_of<Config::kLists, Config::kBlockParts>(
            block, Config::kBlockKeys, part);
        if (Config::kStagesBias) keys.begin = max(keys.begin, work.first_live_key);
        runs[part] =
            work.key_run(params.problem.batch, keys, Config::kBlockKeys / Config::kBlockParts);
      }
      const ptx::Reuse reuse = work.key_reuse;
      tile::load_rows(shared.keys[states.keys.index], params.keys, runs,
                      shared.key_pipeline.acquire(states.keys), reuse);
      states.keys.advance();
      if (block == first) producer.load_queries(work);
      Config::load_values(params.values, shared, states.values, runs, work.key_reuse);
      states.values.advance();
    }
  }

  static SOFTFUSE_DEVICE void load_values(const CUtensorMap& map, auto& shared, auto state,
                                          const auto& runs, ptx::Reuse reuse) {
    tile::load_rows(shared.values[state.index], map, runs, shared.value_pipeline.acquire(state),
                    reuse);
  }
};

// TF32 GEMMs take no transposed operand, so warps 0 and 1 transpose the values where they land.
struct Tf32Source : TensorSource {
  template <class Input>
  using Operand = tile::Tf32;
  static constexpr int kWarps = 3;
  static constexpr int kValueFillers = 2;
  static constexpr int kExtraRegisters = 8;

  template <class Config>
  struct Storage {
    SOFTFUSE_DEVICE void init_barriers() {
      for (ptx::Mbarrier& barrier : landed) barrier.init(1);
    }

    ptx::Mbarrier landed[Config::kShape.value_stages];
  };

  static SOFTFUSE_DEVICE void load_values(const CUtensorMap& map, auto& shared, auto state,
                                          const tile::RowRun (&runs)[1], ptx::Reuse reuse) {
    auto& values = shared.values[state.index];
    ptx::Mbarrier& landed = shared.kv.landed[state.index];
    shared.value_pipeline.acquire(state);
    if (ptx::elect_one()) {
      landed.arrive_expect_tx(sizeof(values));
      values.start_loading(map, runs[0], landed, reuse);
    }
    __syncwarp();
  }

  static SOFTFUSE_DEVICE void supply(const ForwardParams& /*params*/, auto& shared, int warp) {
    warp == 0 ? transpose(shared, 0) : transpose(shared, 1);
  }

  template <class Config>
  static SOFTFUSE_DEVICE void transpose(SharedStorage<Config>& shared, int warp) {
    convert_blocks(shared, shared.value_pipeline, [&](auto state, uint32_t) {
      shared.kv.landed[state.index].wait(state.phase);
#pragma unroll 1
      for (int square = warp; square < Config::ValueTile::kSquares; square += kValueFillers) {
        shared.values[state.index].transpose(square);
      }
    });
  }
};

}  // namespace softfuse::sm90
