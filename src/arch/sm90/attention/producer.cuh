// The producer warpgroup's first three warps. Warp 2 keeps the pipelines of queries full through
// TMA, and a KV source says what else they do. One lane would do, but a whole warp can keep its
// state in uniform registers.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

// What each type in sources/ provides, with defaults. It adds `produce(producer)`, for warp 2.
struct KvSource {
  // What the GEMMs multiply.
  template <class Input>
  using Operand = Input;
  // Whether FP8 keys are only widened to that. The consumers then apply their scale, and convert
  // the queries.
  static constexpr bool kWidens = false;
  static constexpr int kKvBytes = 2;  // Of an element in a cache
  static constexpr int kWarps = 3;    // Those that have a role
  // The warps that fill a stage of keys, and one of values.
  static constexpr int kKeyFillers = 1;
  static constexpr int kValueFillers = 1;
  static constexpr int kProducerWarpgroups = 1;
  static constexpr int kExtraRegisters = 0;  // That each consumer thread leaves to it

  // Its own part of shared memory.
  template <class Config>
  struct Storage {
    SOFTFUSE_DEVICE void init_barriers() {}
  };

  // The role of warps 0 and 1.
  static SOFTFUSE_DEVICE void supply(const ForwardParams& /*params*/, auto& /*shared*/,
                                     int /*warp*/) {}
  // That of a second warpgroup.
  static SOFTFUSE_DEVICE void convert(const ForwardParams& /*params*/, auto& /*shared*/,
                                      int /*warp*/) {}
};

template <class Config>
struct Producer {
  SOFTFUSE_DEVICE void for_each_tile(auto load) {
    shared.scheduler.for_each_work([&](WorkTileWithSinks& work) {
      if (work.has_sinks(params.problem)) add_sinks(work);
      load(work);
    });
  }

  // The queries' mbarriers cover them too.
  SOFTFUSE_DEVICE void add_sinks(WorkTileWithSinks& work) const {
    for (int first = 0; first < ptx::uniform(work.heads); first += ptx::kWarpThreads) {
      const int head = work.first_head + min(first + ptx::lane(), work.heads - 1);
      work.sinks[first + ptx::lane()] = params.problem.sink(work.sequence.kind, head);
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void load_queries(const WorkTile& work) {
#pragma unroll 1
    for (int group = 0; group < Config::kRowGroups; ++group) {
      const int first_row = Config::first_row_of(group * ptx::kWarpgroupWarps, work.rotation);
      tile::load_rows(
          shared.queries[group][states.queries.index], work.query_map(params),
          {work.query_run(params.problem.batch, Config::kRowGroups * ptx::kWgmmaRows - first_row)},
          shared.query_pipelines[group].acquire(states.queries), ptx::Reuse::kOnce);
    }
    states.queries.advance();
  }

  const ForwardParams& params;
  SharedStorage<Config>& shared;
  PipelineStates<Config> states{};
};

// For a warp that stands between the producer and the consumers, where tensor cores cannot take the
// rows as they are stored. `convert(state, blocks before)` makes that stage of the pipeline ready.
template <class Config, int kStages>
SOFTFUSE_DEVICE void convert_blocks(SharedStorage<Config>& shared,
                                    tile::Pipeline<kStages>& pipeline, auto convert) {
  uint32_t done = 0;
  shared.scheduler.for_each_work([&](const WorkTile& work) {
    for (const uint32_t end = done + ptx::uniform(work.blocks.count); done != end; ++done) {
      const auto state = tile::PipelineState<kStages>::after(done);
      convert(state, done);
      ptx::fence_proxy_async();
      pipeline.commit(state);
    }
  });
}

}  // namespace softfuse::sm90
