// A warp's rows of a gradient, on their way to memory.
#pragma once

#include "arch/cuda/tile/store.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Where a block's threads keep their float32 sums for later: in the order of their registers,
// and each its own.
class Aside {
 public:
  static constexpr int kThreads = kMostSummingThreads;

  // `earlier` counts the values that lie before these, for one thread.
  SOFTFUSE_DEVICE Aside(float* memory, int64_t earlier, int warp)
      : quads_(reinterpret_cast<float4*>(memory + earlier * kThreads) +
               hw::opaque(warp * hw::kWarpThreads + hw::lane())) {}

  template <class Sums>
  SOFTFUSE_DEVICE void put(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < sizeof(Sums) / sizeof(float4); ++i) {
      __stcs(quads_ + i * kThreads, bits_as<float4>(reinterpret_cast<const float(*)[4]>(&sums)[i]));
    }
  }

  template <class Sums>
  SOFTFUSE_DEVICE void add_to(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < sizeof(Sums) / sizeof(float4); ++i) {
      const auto earlier = bits_as<Packet<float, 4>>(__ldcs(quads_ + i * kThreads));
      for (int j = 0; j < 4; ++j) reinterpret_cast<float(*)[4]>(&sums)[i][j] += earlier.values[j];
    }
  }

 private:
  float4* quads_;
};

SOFTFUSE_DEVICE bool takes_packets(const View<4>& gradient, int width) {
  return width * size_of(gradient.dtype) % 16 == 0 && gradient.rows_aligned_to(16);
}

// What turns a tile's sums into a gradient.
template <class Given>
SOFTFUSE_DEVICE float gradient_factor(const Job& job, const Work& work, bool is_dv) {
  const float scale = job.problem.rule.scale;
  if constexpr (!std::is_same_v<Given, Float16>) return is_dv ? 1 : scale;
  return (is_dv ? 1 : scale / work.ds_scale) / kFloat16PScale;
}

// Where the rows of one sequence and head lie in a gradient.
struct RowOrigin {
  int outer;
  int token;
  int head;
};

SOFTFUSE_DEVICE RowOrigin origin_of(const Work& work) {
  return {work.outer, work.view.queries.begin, work.head};
}

// `first_row` counts within the sequence, and may be negative.
template <class Given, int kColumns, int kStaged, class Stores>
SOFTFUSE_DEVICE void store_rows(const tile::Accumulator<kColumns>& sums, float factor,
                                const View<4>& gradient, int width, RowOrigin origin, int first_row,
                                int first_column, tile::Staging<Given, kStaged, Stores>& staging) {
  std::byte* const start = gradient.at(origin.outer, origin.token + first_row, origin.head);
#pragma unroll
  for (int first = 0; first < kColumns; first += kStaged) {
    const int column = first_column + first;
    staging.fill(sums, first, {factor, factor}, hw::pack<Given>);
    staging.copy(greater(-first_row, 0), lesser(width - column, kColumns - first), false,
                 takes_packets(gradient, width), gradient.stride_bytes[3],
                 [&](int row) { return start + gradient.offset(0, row, 0, column); });
  }
}

template <int kColumns, int kStaged>
SOFTFUSE_DEVICE void store_rows(const tile::Accumulator<kColumns>& sums, float factor,
                                const View<4>& gradient, int width, RowOrigin origin, int first_row,
                                int first_column, tile::Staging<float, kStaged>& /*unused*/) {
  tile::store_floats(sums, {factor, factor}, width - first_column, takes_packets(gradient, width),
                     gradient.stride_bytes[3], [&](int row) {
                       const int token = origin.token + first_row + row;
                       return first_row + row < 0
                                  ? nullptr
                                  : gradient.at(origin.outer, token, origin.head, first_column);
                     });
}

}  // namespace softfuse::backward
