// A consumer: one warpgroup that holds the gradients of 64 keys, and takes them through each block
// of queries. Its scores are transposed, so the weights and their gradients are left operands as
// they stand.
//
// The queries' gradient needs the scores' gradients of both consumers. It lags a step, so neither
// has to wait for the other, and one multiplies while the other takes its exponentials.
#pragma once

#include "arch/cuda/attention_backward/probs.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/attention_backward/dkv_accum.cuh"
#include "arch/sm90/tile/gemm.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::backward::fused {

// Whose gradients its block has. In a pair, weights go one way and upstream out . value the other.
enum class Role : uint8_t { kBoth, kKeys, kValues };

template <class Config, Role kRole>
class Consumer {
 public:
  // `warp` counts among the consumers' warps.
  SOFTFUSE_DEVICE Consumer(const Params& params, SharedStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.queue.for_each_work([&](const Work& work) {
      for_each_sum([](auto& sums) { sums = {}; });
      if (const int steps = hw::uniform(work.steps()); steps > 0) {
        const Range unmasked = uniform(work.unmasked_blocks);
        const bool has_references = hw::uniform(work.has_references);
        const float ds_scale =
            kIsFloat16 ? bits_as<float>(hw::uniform(bits_as<int>(work.ds_scale))) : 1;
        shared_.key_ring.wait(keys_);
        for_each_step(work, [&](int step, int block, int head) {
          if (step > 0 && step % kMostSteps == 0) set_aside(step > kMostSteps);
          if constexpr (kRole == Role::kValues) {
            take_step_for_values();
          } else {
            take_step({params_, work, first_row(work), block, head, !contains(unmasked, block),
                       has_references, ds_scale},
                      step);
          }
        });
        if constexpr (kRole != Role::kValues) {
          shared_.gradient_ring.wait(old_gradients_);
          send_squares(steps - 1, Config::kSquares);
          old_gradients_.advance();
        }
        release(shared_.key_ring, keys_);
        if (steps > kMostSteps) take_up();
      }
      // A warp's own rows of that slot, since others may already be writing the next tile's.
      static_assert(sizeof(tile::TmaStaging<Given, kSquareSide>) == kWarpRows * kPanelRowBytes);
      auto* const stagings = reinterpret_cast<tile::TmaStaging<Given, kSquareSide>*>(
          &shared_.gradients[new_gradients_.slot]);
      for_each_sum(
          [&](auto& sums) { sums.store(params_, work, first_row(work), stagings[warp_]); });
      __syncwarp();
    });
  }

 private:
  using Given = typename Config::Given;
  using Block = tile::Accumulator<Config::kQueries>;
  using Square = tile::Accumulator<kSquareSide>;
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kIsFloat16 = std::is_same_v<Given, Float16>;
  // In pairs. At 192 / 128, or beside a softcap's slopes, the registers hold fewer.
  static constexpr int kEarlyStats =
      kShape.dim == kShape.dim_v && Config::kScores == gpu::Scores::kPlain ? 8 : 4;
  static constexpr int kMostSteps = gpu::kMostSummedGradients / Config::kQueries;

  SOFTFUSE_DEVICE int warpgroup() const { return warp_ / hw::kWarpgroupWarps; }
  SOFTFUSE_DEVICE int first_row(const Work& work) const {
    return work.rows.end - kTileKeys + warp_ * kWarpRows;
  }

  template <int kSlots>
  static SOFTFUSE_DEVICE void release(tile::Ring<kSlots>& ring, tile::Cursor<kSlots>& place) {
    ring.release(place);
    __syncwarp();
    place.advance();
  }

  // Once the whole warp has written its part.
  template <int kSlots>
  static SOFTFUSE_DEVICE void fill(tile::Ring<kSlots>& ring, tile::Cursor<kSlots>& place) {
    __syncwarp();
    if (hw::elect_lane()) ring.filled(place).arrive();
    __syncwarp();
    place.advance();
  }

  template <class Own, class Other>
  SOFTFUSE_DEVICE void start_block(Block& result, const Own& own, const Other& other) const {
    hw::begin_products();
    tile::start_product_transposed(result, own.operand().from(warpgroup() * hw::kWgmmaRows, 0),
                                   other);
  }

  SOFTFUSE_DEVICE const auto& keys() const { return shared_.keys[keys_.slot]; }

  // While products run, a load from shared memory takes hundreds of clocks. So the first of a
  // thread's values of lse or delta are loaded well before they are needed.
  SOFTFUSE_DEVICE auto load_stat(int which) const {
    const float2* pairs = shared_.stats[queries_.slot][which] + hw::lane() % 4;
    std::array<float2, kEarlyStats> early;
#pragma unroll
    for (int i = 0; i < kEarlyStats; ++i) early[i] = hw::load_shared_pair(pairs + 4 * i);
    return [=](int /*row*/, int column) {
      const float2 pair = column / 8 < kEarlyStats ? early[column / 8] : pairs[column / 2];
      return column % 2 == 0 ? pair.x : pair.y;
    };
  }

  SOFTFUSE_DEVICE void take_step(const Patch& patch, int step) {
    const auto& stage = shared_.stages[queries_.slot];
    Block scores;
    Block upstream;
    shared_.query_ring.wait(queries_);
    const auto lse = load_stat(0);
    start_block(scores, keys().first, stage.first);
    if constexpr (Config::kIsRoomy) start_block(upstream, keys().second, stage.second);
    tile::finish<Config::kIsRoomy ? 1 : 0>(scores);

    Weights<Given, Config::kQueries, Side::kKeys, Config::kScores> weights;
    weights.take(scores, patch, lse);
    if constexpr (kRole == Role::kKeys) shared_.channels[warp_].send(weights.values(), messages_);
    // Squares go at different times, so that each has left before the next is made.
    if (!Config::kIsRoomy && step > 0) {
      shared_.gradient_ring.wait(old_gradients_);
      send_squares(step - 1, Config::kSquares - kConsumers);
    }

    const auto delta = load_stat(1);
    if constexpr (kRole == Role::kKeys) {
      upstream = shared_.channels[warp_].template receive<Block>(messages_);
    } else {
      tile::prepare(of_values_);
      tile::start_product(of_values_, weights.values(), stage.second, true);
      if constexpr (!Config::kIsRoomy) start_block(upstream, keys().second, stage.second);
      if (Config::kIsRoomy && step > 0) shared_.gradient_ring.wait(old_gradients_);
      tile::finish<Config::kIsRoomy ? 1 : 0>(upstream);
    }
    weights.differentiate(upstream, patch, delta);
    Kept<Given, Config::kQueries> gradients;
    gradients.set(upstream);
    shared_.gradients[new_gradients_.slot].store(gradients.pairs, warp_ * kWarpRows);
    if constexpr (kRole == Role::kKeys) shared_.channels[warp_].release(messages_);

    // The first step has no gradients before it. Its square is made anyway, and dropped.
    Square square;
    start_square(square, Config::last_square(warpgroup(), step - 1));
    tile::prepare(of_keys_);
    tile::start_product(of_keys_, gradients, stage.first, true);
    hw::publish_shared_writes();
    tile::finish<1>(square);
    // Not before the square is done: this also tells the others that its slot is free.
    fill(shared_.gradient_ring, new_gradients_);
    if (step > 0) {
      old_gradients_.advance();
      send(square);
    }
    tile::finish<0>(of_keys_);
    if constexpr (kRole == Role::kBoth) hw::pin(of_values_.values);
    release(shared_.query_ring, queries_);
  }

  SOFTFUSE_DEVICE void take_step_for_values() {
    const auto& of_out = shared_.stages[queries_.slot].first;
    auto& channel = shared_.channels[warp_];
    Block upstream;
    shared_.query_ring.wait(queries_);
    start_block(upstream, keys().first, of_out);
    tile::finish<0>(upstream);
    channel.send(upstream, messages_);
    const auto weights = channel.template receive<Kept<Given, Config::kQueries>>(messages_);
    tile::prepare(of_values_);
    tile::start_product(of_values_, weights, of_out, true);
    tile::finish<0>(of_values_);
    channel.release(messages_);
    release(shared_.query_ring, queries_);
  }

  SOFTFUSE_DEVICE void start_square(Square& square, int index) const {
    const auto gradients =
        shared_.gradients[old_gradients_.slot].operand().from(0, index / Config::kPanels);
    const auto columns = keys().first.operand().from(0, index % Config::kPanels);
    hw::begin_products();
#pragma unroll
    for (int k = 0; k < kTileKeys; k += hw::kMmaDepth) {
      hw::Wgmma<Given, kSquareSide, true, true>::issue(square.values, gradients.rows_from(k),
                                                       columns.rows_from(k), k > 0);
    }
    hw::commit_products();
  }

  SOFTFUSE_DEVICE void send(const Square& square) {
    auto& ring = shared_.square_rings[warpgroup()];
    ring.claim(squares_);
#pragma unroll
    for (int i = 0; i < square.kCount / 4; ++i) {
      const float4 quad{square.values[4 * i], square.values[4 * i + 1], square.values[4 * i + 2],
                        square.values[4 * i + 3]};
      hw::store_shared(hw::shared_address(&shared_.squares[squares_.slot][warp_][i][hw::lane()]),
                       bits_as<uint4>(quad));
    }
    fill(ring, squares_);
  }

  // This warpgroup's, of those before `end`.
  SOFTFUSE_DEVICE void send_squares(int step, int end) {
#pragma unroll 1
    for (int index = Config::first_square(warpgroup(), step); index < end; index += kConsumers) {
      Square square;
      start_square(square, index);
      tile::finish<0>(square);
      send(square);
    }
  }

  template <class Use>
  SOFTFUSE_DEVICE void for_each_sum(Use use) {
    if constexpr (kRole != Role::kValues) use(of_keys_);
    if constexpr (kRole != Role::kKeys) use(of_values_);
  }

  SOFTFUSE_DEVICE void take_up() {
    for_each_sum([&](auto& sums) { sums.aside(params_, warp_).add_to(sums); });
  }

  SOFTFUSE_DEVICE void set_aside(bool has_earlier) {
    if (has_earlier) take_up();
    for_each_sum([&](auto& sums) {
      sums.aside(params_, warp_).put(sums);
      sums = {};
    });
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::Cursor<kShape.key_stages> keys_;
  tile::Cursor<kShape.stages> queries_;
  tile::Cursor<2> new_gradients_;
  tile::Cursor<2> old_gradients_;
  tile::Cursor<kShape.square_slots> squares_;
  tile::Cursor<1> messages_;
  KeySums<Config, false> of_keys_;
  KeySums<Config, true> of_values_;
};

}  // namespace softfuse::backward::fused
