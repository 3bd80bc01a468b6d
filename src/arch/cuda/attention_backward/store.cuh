// A warp's rows of a gradient, on their way to memory.
#pragma once

#include "arch/cuda/tile/store.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Where a CTA's threads flush their float32 accumulators, each its own and in register order.
class FlushBuffer {
 public:
  static constexpr int kThreads = kMaxSummingThreads;

  // `earlier` counts the values that lie before these, for one thread.
  SOFTFUSE_DEVICE FlushBuffer(float* memory, int64_t earlier, int warp)
      : quads_(reinterpret_cast<float4*>(memory + earlier * kThreads) +
               ptx::opaque(warp * ptx::kWarpThreads + ptx::lane())) {}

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
      const auto earlier = bits_as<Vec<float, 4>>(__ldcs(quads_ + i * kThreads));
      for (int j = 0; j < 4; ++j) reinterpret_cast<float(*)[4]>(&sums)[i][j] += earlier.values[j];
    }
  }

 private:
  float4* quads_;
};

SOFTFUSE_DEVICE bool is_vectorized(const View<4>& gradient, int width) {
  return width * size_of(gradient.dtype) % 16 == 0 && gradient.rows_aligned_to(16);
}

// What turns a tile's accumulator into a gradient.
template <class Input>
SOFTFUSE_DEVICE float gradient_factor(const CommonParams& params, const Work& work, bool is_dv) {
  const float scale = params.problem.modifier.scale;
  const float of_dv = params.problem.dropout.factor;
  if constexpr (!std::is_same_v<Input, Float16>) return is_dv ? of_dv : scale;
  return (is_dv ? of_dv : scale / work.ds_scale) / kFloat16PScale;
}

// Where a run of rows of one sequence and head starts in a gradient.
struct RowOrigin {
  int outer;
  int token;
  int head;
};

SOFTFUSE_DEVICE RowOrigin origin_of(const Work& work, int head) {
  return {work.outer, work.view.queries.begin + work.rows.begin, head};
}

// `first_row` counts from the origin, and may be negative. Rows before the origin are left out.
template <class Input, int kColumns, int kStaged, class Stores>
SOFTFUSE_DEVICE void store_rows(const tile::Accumulator<kColumns>& sums, float factor,
                                const View<4>& gradient, int width, RowOrigin origin, int first_row,
                                int first_column, tile::Staging<Input, kStaged, Stores>& staging) {
  std::byte* const start = gradient.at(origin.outer, origin.token + first_row, origin.head);
#pragma unroll
  for (int first = 0; first < kColumns; first += kStaged) {
    const int column = first_column + first;
    staging.fill(sums, first, {factor, factor}, ptx::pack<Input>);
    const int columns = min(width - column, kColumns - first);
    if (is_vectorized(gradient, width)) [[likely]] {
      staging.copy_vectors(-first_row, columns, start + column * sizeof(Input),
                           gradient.stride_bytes[1]);
    } else {
      staging.copy(max(-first_row, 0), columns, false, false, gradient.stride_bytes[3],
                   start + gradient.offset(0, tile::lane_row(), 0, column));
    }
  }
}

template <int kColumns, int kStaged>
SOFTFUSE_DEVICE void store_rows(const tile::Accumulator<kColumns>& sums, float factor,
                                const View<4>& gradient, int width, RowOrigin origin, int first_row,
                                int first_column, tile::Staging<float, kStaged>& /*unused*/) {
  tile::store_floats(sums, {factor, factor}, width - first_column, is_vectorized(gradient, width),
                     gradient.stride_bytes[3], [&](int row) {
                       const int token = origin.token + first_row + row;
                       return first_row + row < 0
                                  ? nullptr
                                  : gradient.at(origin.outer, token, origin.head, first_column);
                     });
}

// For `BackEnd::splits_to_add`. Those rows are aligned, and padded to whole vectors.
template <int kColumns>
SOFTFUSE_DEVICE void store_split_rows(const tile::Accumulator<kColumns>& sums, float factor,
                                      const View<4>& splits, int width, RowOrigin origin,
                                      int first_row, int first_column) {
  std::byte* const start =
      splits.at(origin.outer, origin.token + first_row, origin.head, first_column);
  tile::store_floats(
      sums, {factor, factor}, width - first_column, true, sizeof(float),
      [&](int row) { return first_row + row < 0 ? nullptr : start + splits.offset(0, row); });
}

}  // namespace softfuse::backward
