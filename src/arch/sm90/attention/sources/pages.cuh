// The KV source for a cache of the queries' type: warp 0 loads the keys, and warp 1 the values.
#pragma once

#include "arch/sm90/attention/producer.cuh"
#include "arch/sm90/attention/sources/page_walk.cuh"

namespace softfuse::sm90 {

// Keeps one pipeline full. All calls are made by a whole warp. Listed rows have a loop of their
// own, which keeps their instructions out of the usual one.
template <class Config, template <class> class Shared, class Chunk>
class PageProducer {
 public:
  SOFTFUSE_DEVICE PageProducer(const ForwardParams& params, Shared<Config>& shared, bool for_keys,
                               Chunk* chunks)
      : shared_(shared),
        for_keys_(for_keys),
        chunks_(chunks),
        walk_(params, shared.kv.places[for_keys], for_keys) {
    if (params.pages_take_boxes) ptx::prefetch_tensormap(for_keys ? params.keys : params.values);
  }

  // For a warp that does nothing else.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void run(tile::ProducerPlace stage) {
    shared_.scheduler.for_each_work([&](const WorkTile& work) {
      for (int chunk = 0, end = count_chunks(work); chunk < end; ++chunk, stage.advance())
        load_chunk<kListsRows>(work, chunk, end, stage);
    });
    ptx::cp_async_wait_all();
  }

  static SOFTFUSE_DEVICE int count_chunks(const WorkTile& work) {
    return ptx::uniform(work.blocks.count) * Walk::kBlockChunks;
  }

  // Chunks count from 0, and take the last block first.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void load_chunk(const WorkTile& work, int chunk, int chunks,
                                  const tile::ProducerPlace& stage) {
    const int chunks_ahead = Config::blocks_ahead(work) * Walk::kBlockChunks;
    if (for_keys_ && chunk == max(chunks - chunks_ahead, 0) && ptx::elect_one())
      shared_.scheduler.request();
    if constexpr (kListsRows) {
      walk_.start_listed_copy(work, chunk, chunks_[stage.index()], stage);
    } else {
      walk_.start_copy(work, chunk, chunks_[stage.index()], stage);
    }
  }

 private:
  using Walk = PageWalk<Config, Chunk>;

  Shared<Config>& shared_;
  bool for_keys_;
  Chunk* chunks_;
  Walk walk_;
};

struct PageSource : KvSource, PagedKv {
  static constexpr int kExtraRegisters = 8;

  template <class Config>
  struct Storage : KvSource::Storage<Config> {
    Places places[2];
  };

  static SOFTFUSE_DEVICE void produce(auto producer) {
    producer.for_each_tile([&](const WorkTile& work) { producer.load_queries(work); });
  }

  // Where keys and values are alike, their two warps run the same instructions. Short tiles gain
  // much from that, since the roles' loops together outgrow the instruction cache.
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, auto& shared, int warp) {
    const bool for_keys = warp == 0;
    const auto run = [&](bool is_keys, auto* chunks, tile::ProducerPlace stage) {
      PageProducer producer(params, shared, is_keys, chunks);
      params.pages_take_offsets ? producer.template run<true>(stage)
                                : producer.template run<false>(stage);
    };
    const tile::ProducerPlace keys = shared.key_pipeline.place();
    const tile::ProducerPlace values = shared.value_pipeline.place();
    if constexpr (std::is_same_v<decltype(shared.keys[0]), decltype(shared.values[0])>) {
      run(for_keys, for_keys ? &shared.keys[0] : &shared.values[0], for_keys ? keys : values);
    } else {
      for_keys ? run(true, shared.keys, keys) : run(false, shared.values, values);
    }
  }
};

}  // namespace softfuse::sm90
