// Takes a warp's queries from global memory to the 8-bit operand of Q K^T.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/sm90/attention_8bit/config.cuh"
#include "arch/sm90/attention_8bit/numbers.cuh"

namespace softfuse::sm90::eight_bit {

// By a warp of the producer. The consumers load them themselves.
SOFTFUSE_DEVICE void prefetch_queries(const AttentionProblem& problem, const WorkTile& work) {
  constexpr int kLineBytes = 128;
#pragma unroll 1
  for (int row = ptx::lane(); row < work.queries.size() << work.shape.heads_log2;
       row += ptx::kWarpThreads) {
    const int token =
        work.sequence.queries.begin + work.queries.begin + (row >> work.shape.heads_log2);
    const int head = work.first_head + min(row & (work.shape.heads() - 1), work.heads - 1);
    const std::byte* const first =
        problem.q.at(problem.batch.outer_index(work.sequence), token, head);
#pragma unroll 1
    for (int byte = 0; byte < problem.dim * problem.q.stride_bytes[3]; byte += kLineBytes)
      ptx::prefetch(first + byte);
  }
  __syncwarp();
}

// A dot product is the stored one * `unit` * the block's scale + `offset`.
struct QueryUnits {
  float unit[tile::kThreadRows];
  float offset[tile::kThreadRows];  // With the keys' mean
};

// A quad shares its two rows, 16 channels at a time.
template <class Config>
class QueryWriter : cuda::WarpRows<Config> {
 public:
  SOFTFUSE_DEVICE explicit QueryWriter(const cuda::WarpRows<Config>& rows) : Rows(rows) {}

  // Warpgroups that share their rows each write a part of the columns.
  SOFTFUSE_DEVICE QueryUnits write(const Quantisation& quantisation, auto& tile, int first_row,
                                   int part) const {
    const AttentionProblem& problem = params_.problem;
    constexpr int kParts = Config::kShape.value_parts();
    const auto is_own = [&](int vec) { return kParts == 1 || vec % kParts == part; };
    Run<typename Config::Stored, 16> runs[tile::kThreadRows][kVecs];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const std::byte* const source =
          problem.q.at(problem.batch.outer_index(work_.sequence), token(own(row)), head(own(row)));
#pragma unroll
      for (int vec = 0; vec < kVecs; ++vec)
        runs[row][vec].load(source, column(vec), is_own(vec) ? problem.dim : 0);
    }

    // Or the second row is loaded only once the first has come.
    __syncwarp();

    QueryUnits units{};
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const auto store = [&](int vec, uint4 bytes) {
        if (!is_own(vec)) return;
        *reinterpret_cast<uint4*>(tile.bytes + tile.offset(first_row + own(row), column(vec))) =
            bytes;
      };
      if constexpr (Config::kIsInt8) {
        const Channel* channels =
            quantisation.channels_of(problem, work_.sequence.index, work_.kv_head);
        quantise(runs[row], channels, units.unit[row], units.offset[row], store);
      } else {
        // The softmax takes only the size of a scale.
        const float scale = problem.query_scale.of(head(own(row))) *
                            (Config::kIsPaged ? problem.key_scale.of(work_.kv_head) : 1);
        units.unit[row] = fabsf(scale);
        for (int vec = 0; vec < kVecs; ++vec) store(vec, runs[row][vec].bytes(scale < 0));
      }
    }
    return units;
  }

 private:
  using Rows = cuda::WarpRows<Config>;
  using Rows::head, Rows::own, Rows::params_, Rows::token, Rows::work_;
  static constexpr int kDim = Config::kShape.dim;
  static constexpr int kVecs = kDim / 64;

  static SOFTFUSE_DEVICE int column(int vec) {
    return 64 * vec + ptx::opaque(ptx::lane()) % 4 * 16;
  }

  static SOFTFUSE_DEVICE void quantise(const auto& runs, const Channel* channels, float& unit,
                                       float& offset, auto store) {
    float values[kVecs][16];
    LargestSize largest;
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      const auto* const pairs = reinterpret_cast<const Vec<Channel, 2>*>(channels + column(vec));
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const Vec<Channel, 2> pair = pairs[i / 2];
        for (int half = 0; half < 2; ++half) {
          const float value = runs[vec][i + half];
          offset = fmaf(value, pair.values[half].mean, offset);
          largest.add(values[vec][i + half] = value * pair.values[half].factor);
        }
      }
    }
    offset = tile::reduce_row(offset, [](float a, float b) { return a + b; });
    largest.bits = tile::reduce_row(largest.bits, [](int a, int b) { return max(a, b); });
    unit = largest.value() * (1 / kLargest<int8_t>);
    const float inverse = __fdividef(kLargest<int8_t>, largest.value());
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec)
      store(vec, narrow_vec<int8_t>([&](int i) { return values[vec][i] * inverse; }));
  }
};

}  // namespace softfuse::sm90::eight_bit
