// A consumer: one warpgroup that holds dK and dV for 64 keys, and takes them through each block of
// queries. Its scores are transposed, so P and dS are A operands as they stand.
//
// dQ needs the dS of both consumers. It lags a step, so neither has to wait for the other, and one
// multiplies while the other takes its exponentials.
#pragma once

#include "arch/cuda/attention_backward/dead_keys.cuh"
#include "arch/cuda/attention_backward/probs.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/attention_backward/bias.cuh"
#include "arch/sm90/attention_backward/dkv_accum.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::backward::fused {

// Whose gradients its CTA has. In a pair, P goes one way and dP the other.
enum class Role : uint8_t { kBoth, kKeys, kValues };

template <class Config, Role kRole>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.template for_each_work<Config::kLists && Config::kIsPair>(
        [&](const Work& work) {
          for_each_sum([](auto& sums) { sums = {}; });
          if (const int steps = ptx::uniform(work.steps()); steps > 0) {
            const bool has_references = ptx::uniform(work.has_references);
            const float ds_scale =
                kIsFloat16 ? bits_as<float>(ptx::uniform(bits_as<int>(work.ds_scale))) : 1;
            shared_.key_pipeline.wait(keys_);
            if (Config::kLists && kRole != Role::kValues && ptx::uniform(work.may_have_dead_keys))
              clear_dead_keys();
            BlockProbs probs;
            for_each_step<Config>(work, [&](Step step) {
              if (step.index > 0 && step.index % kMaxSteps == 0) flush(step.index > kMaxSteps);
              if constexpr (kRole == Role::kValues) {
                take_step_for_values();
              } else {
                const WarpTile warp_tile{params_,        work,      first_row(work),
                                         step.block,     step.head, step.is_partial,
                                         has_references, ds_scale,  step.queries_end};
                // The heads of a block share its mask.
                probs.find_mask(
                    warp_tile, step.opens_block && (step.index == 0 || !params_.blocks_share_mask));
                take_step(probs, warp_tile, step.index);
              }
            });
            if constexpr (kRole != Role::kValues) {
              shared_.ds_pipeline.wait(old_ds_);
              send_dq_tiles(work, steps - 1, Config::kDqTiles);
              old_ds_.advance();
            }
            shared_.key_pipeline.release_and_advance(keys_);
            if (steps > kMaxSteps) add_flushed();
          }
          if (Config::kLists && work.parts > 1 && !join_parts(work)) return;
          // A warp's own rows of that stage, since others may already be writing the next tile's.
          static_assert(sizeof(Staging) == kWarpRows * kPanelRowBytes);
          auto* const stagings = reinterpret_cast<Staging*>(&shared_.ds[new_ds_.index]);
          for_each_sum(
              [&](auto& sums) { sums.store(params_, work, first_row(work), stagings[warp_]); });
          __syncwarp();
        });
  }

 private:
  using Input = typename Config::Input;
  using Block = tile::Accumulator<Config::kQueries>;
  using BlockProbs = Probs<Input, Config::kQueries, Side::kKeys, Config::kScores>;
  using WarpTile = typename BlockProbs::WarpTile;
  using DqTile = tile::Accumulator<kDqTileSide>;
  using Staging = tile::TmaStaging<Input, kDqTileSide>;
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kIsFloat16 = std::is_same_v<Input, Float16>;
  // In pairs. At head dims 192 / 128, or beside a softcap's derivatives, the registers hold fewer.
  static constexpr int kEarlyStats =
      kShape.dim == kShape.dim_v && are_dot_products(Config::kScores) ? 8 : 4;
  static constexpr int kMaxSteps = cuda::kMaxSummedGradients / Config::kQueries;

  SOFTFUSE_DEVICE int warpgroup() const { return warp_ / ptx::kWarpgroupWarps; }
  SOFTFUSE_DEVICE int first_row(const Work& work) const {
    return work.rows.end - kTileKeys + warp_ * kWarpRows;
  }

  SOFTFUSE_DEVICE void start_block(Block& result, const auto& own, const auto& other) const {
    ptx::wgmma_fence();
    tile::start_gemm_transposed(result, own.operand().from(warpgroup() * ptx::kWgmmaRows, 0),
                                other);
  }

  SOFTFUSE_DEVICE const auto& keys() const { return shared_.keys[keys_.index]; }

  // While GEMMs run, a load from shared memory takes hundreds of clocks. So the first of a thread's
  // values of lse or delta are loaded well before they are needed.
  SOFTFUSE_DEVICE auto load_stat(int which) const {
    const float2* pairs = shared_.stats[queries_.index][which] + ptx::lane() % 4;
    std::array<float2, kEarlyStats> early;
#pragma unroll
    for (int i = 0; i < kEarlyStats; ++i) early[i] = ptx::load_shared_pair(pairs + 4 * i);
    return [=](int /*row*/, int column) {
      const float2 pair = column / 8 < kEarlyStats ? early[column / 8] : pairs[column / 2];
      return column % 2 == 0 ? pair.x : pair.y;
    };
  }

  // A warp's own rows. The other consumer reads them only after this one's first dS.
  SOFTFUSE_DEVICE void clear_dead_keys() const {
    constexpr int kPassRows = ptx::kWarpThreads * ptx::kCopyBytes / kPanelRowBytes;
    clear_non_finite<Input, Config::kPanels * kWarpRows / kPassRows>([&](int vec) {
      return keys().first.panel_address(vec % Config::kPanels,
                                        warp_ * kWarpRows + vec / Config::kPanels * kPassRows) +
             ptx::lane() * ptx::kCopyBytes;
    });
    ptx::fence_proxy_async();
    ptx::bar_sync<ptx::kWarpgroupThreads>(1 + warpgroup());
  }

  SOFTFUSE_DEVICE void take_step(BlockProbs& probs, const WarpTile& warp_tile, int step) {
    const auto& stage = shared_.stages[queries_.index];
    Block scores;
    Block dp;
    shared_.query_pipeline.wait(queries_);
    const auto lse = load_stat(0);
    start_block(scores, keys().first, stage.first);
    if constexpr (Config::kHoldsTwoResults) start_block(dp, keys().second, stage.second);
    probs.find_survivors(warp_tile);
    StepBias<Config> bias;
    if constexpr (Config::kStagesBias) bias.load(params_, shared_, warp_, bias_);
    probs.take(scores, warp_tile, lse, [&] {
      tile::finish<Config::kHoldsTwoResults ? 1 : 0>(scores);
      if constexpr (Config::kStagesBias) {
        bias.add_to(scores, params_.problem.modifier);
        // Only now, or this could overtake the loads.
        ptx::fence_operand(scores.values);
        shared_.bias_pipelines[warpgroup()].release_and_advance(bias_);
      }
    });
    const auto kept = probs.after_dropout(warp_tile);
    if constexpr (kRole == Role::kKeys) shared_.channels[warp_].send(kept, messages_);
    // dQ tiles go at different times, so that each has left before the next is made.
    if (!Config::kHoldsTwoResults && step > 0) {
      shared_.ds_pipeline.wait(old_ds_);
      send_dq_tiles(warp_tile.work, step - 1, Config::kDqTiles - kConsumers);
    }

    const auto delta = load_stat(1);
    if constexpr (kRole == Role::kKeys) {
      dp = shared_.channels[warp_].template receive<Block>(messages_);
    } else {
      tile::prepare(dv_);
      tile::start_gemm(dv_, kept, stage.second, true);
      if constexpr (!Config::kHoldsTwoResults) start_block(dp, keys().second, stage.second);
      if (Config::kHoldsTwoResults && step > 0) shared_.ds_pipeline.wait(old_ds_);
      tile::finish<Config::kHoldsTwoResults ? 1 : 0>(dp);
    }
    probs.differentiate(dp, warp_tile, delta);
    Packed<Input, Config::kQueries> ds;
    ds.set(dp);
    shared_.ds[new_ds_.index].store(ds.pairs, warp_ * kWarpRows);
    if constexpr (kRole == Role::kKeys) shared_.channels[warp_].release(messages_);

    // The first step has no dS before it. Its dQ tile is made anyway, and dropped.
    DqTile dq_tile;
    start_dq_tile(dq_tile, Config::last_dq_tile(warpgroup(), step - 1));
    tile::prepare(dk_);
    tile::start_gemm(dk_, ds, stage.first, true);
    ptx::fence_proxy_async();
    tile::finish<1>(dq_tile);
    // Not before the dQ tile is done: this also tells the others that its stage is free.
    shared_.ds_pipeline.commit(new_ds_);
    new_ds_.advance();
    if (step > 0) {
      old_ds_.advance();
      send(dq_tile, warp_tile.work, step - 1, Config::last_dq_tile(warpgroup(), step - 1));
    }
    tile::finish<0>(dk_);
    if constexpr (kRole == Role::kBoth) ptx::fence_operand(dv_.values);
    shared_.query_pipeline.release_and_advance(queries_);
  }

  SOFTFUSE_DEVICE void take_step_for_values() {
    const auto& d_out = shared_.stages[queries_.index].first;
    auto& channel = shared_.channels[warp_];
    Block dp;
    shared_.query_pipeline.wait(queries_);
    start_block(dp, keys().first, d_out);
    tile::finish<0>(dp);
    channel.send(dp, messages_);
    const auto probs = channel.template receive<Packed<Input, Config::kQueries>>(messages_);
    tile::prepare(dv_);
    tile::start_gemm(dv_, probs, d_out, true);
    tile::finish<0>(dv_);
    channel.release(messages_);
    shared_.query_pipeline.release_and_advance(queries_);
  }

  SOFTFUSE_DEVICE void start_dq_tile(DqTile& dq_tile, int index) const {
    const auto ds = shared_.ds[old_ds_.index].operand().from(0, index / Config::kPanels);
    const auto columns = keys().first.operand().from(0, index % Config::kPanels);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileKeys; k += ptx::kMmaDepth) {
      ptx::Wgmma<Input, kDqTileSide, true, true>::issue(dq_tile.values, ds.rows_from(k),
                                                        columns.rows_from(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  // Through the warp's own part of the idle pipeline.
  SOFTFUSE_DEVICE void store(const DqTile& dq_tile, const Work& work, int step, int index) const {
    const int first_row = work.others<false>(work.block_of(step), Config::kQueries).begin +
                          index / Config::kPanels * kDqTileSide +
                          ptx::opaque(warp_) % ptx::kWarpgroupWarps * kWarpRows;
    store_rows(dq_tile, gradient_factor<Input>(params_, work, /*is_dv=*/false), params_.gradients.q,
               params_.problem.dim,
               {work.outer, work.view.keys.begin, work.other_head_of<false>(step)}, first_row,
               index % Config::kPanels * kDqTileSide,
               reinterpret_cast<Staging&>(shared_.dq_tiles[0][warp_]));
    __syncwarp();
  }

  SOFTFUSE_DEVICE void send(const DqTile& dq_tile, const Work& work, int step, int index) {
    if (Config::tiles_store_dq(params_)) [[unlikely]]
      return store(dq_tile, work, step, index);
    auto& pipeline = shared_.dq_pipelines[warpgroup()];
    pipeline.acquire(dq_tiles_);
#pragma unroll
    for (int i = 0; i < dq_tile.kCount / 4; ++i) {
      if constexpr (Config::kHasHalfPanel) {
        if (i == dq_tile.kCount / 8 && Config::is_half_used(index)) break;
      }
      const float4 quad{dq_tile.values[4 * i], dq_tile.values[4 * i + 1], dq_tile.values[4 * i + 2],
                        dq_tile.values[4 * i + 3]};
      ptx::store_shared(
          ptx::shared_address(&shared_.dq_tiles[dq_tiles_.index][warp_][i][ptx::lane()]),
          bits_as<uint4>(quad));
    }
    pipeline.commit(dq_tiles_);
    dq_tiles_.advance();
  }

  // This warpgroup's, of those before `end`.
  SOFTFUSE_DEVICE void send_dq_tiles(const Work& work, int step, int end) {
#pragma unroll 1
    for (int index = Config::first_dq_tile(warpgroup(), step); index < end; index += kConsumers) {
      DqTile dq_tile;
      start_dq_tile(dq_tile, index);
      tile::finish<0>(dq_tile);
      send(dq_tile, work, step, index);
    }
  }

  SOFTFUSE_DEVICE void for_each_sum(auto use) {
    if constexpr (kRole != Role::kValues) use(dk_);
    if constexpr (kRole != Role::kKeys) use(dv_);
  }

  SOFTFUSE_DEVICE void add_flushed() {
    for_each_sum([&](auto& sums) { sums.flush_buffer(params_, warp_).add_to(sums); });
  }

  // Of a tile that is shared out. Each warp's last part adds the others' sums, and returns true.
  SOFTFUSE_DEVICE bool join_parts(const Work& work) {
    for_each_sum([&](auto& sums) {
      sums.part_buffer(params_, work.first_buffer + work.part, warp_).put(sums);
    });
    __syncwarp();
    const int arrival = warp_ + (kRole == Role::kValues ? kConsumerWarps : 0);
    if (!ptx::uniform(ptx::lane() == 0 && is_last_part(params_, work, arrival))) return false;
#pragma unroll 1
    for (int part = 0; part < ptx::uniform(work.parts); ++part) {
      if (part == ptx::uniform(work.part)) continue;
      for_each_sum([&](auto& sums) {
        sums.part_buffer(params_, work.first_buffer + part, warp_).add_to(sums);
      });
    }
    return true;
  }

  SOFTFUSE_DEVICE void flush(bool has_earlier) {
    if (has_earlier) add_flushed();
    for_each_sum([&](auto& sums) {
      sums.flush_buffer(params_, warp_).put(sums);
      sums = {};
    });
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PipelineState<kShape.key_stages> keys_;
  tile::PipelineState<kShape.stages> queries_;
  tile::PipelineState<2> new_ds_;
  tile::PipelineState<2> old_ds_;
  tile::PipelineState<kShape.dq_stages> dq_tiles_;
  tile::PipelineState<1> messages_;
  typename StepBias<Config>::State bias_;
  DkvAccum<Config, false> dk_;
  DkvAccum<Config, true> dv_;
};

}  // namespace softfuse::backward::fused
