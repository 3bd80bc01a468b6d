// What becomes of a warp's rows when their keys run out: a result, or partial rows.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/cuda/tile/store.cuh"
#include "ops/attention/softmax.h"

namespace softfuse::gpu {

template <class Config>
class Epilogue : WarpRows<Config> {
 public:
  using Weighted = tile::Accumulator<Config::kOwnColumns>;
  using Staging = typename Config::Staging;

  // `part` counts the accumulator's widths that lie before it in a row.
  SOFTFUSE_DEVICE Epilogue(const WarpRows<Config>& rows, int part)
      : WarpRows<Config>(rows), part_(part) {}

  template <class Softmax>
  SOFTFUSE_DEVICE void store(Weighted& weighted, const Softmax& softmax, Staging& staging) const {
    // Each load from shared memory takes long, so these wait together.
    const bool has_bad_page = Config::kIsPaged && work_.has_bad_page;
    const bool resumes = work_.resumes;
    const bool is_partial = work_.is_partial;
    const Ending ending = load_ending();
    States states = {softmax.state(0), softmax.state(1)};
    if (missing_rows() >= kWarpRows) return;
    if (has_bad_page) states[0].sum = states[1].sum = kNaN;
    if (resumes) take_up(weighted, states);
    if (is_partial) return set_aside(weighted, states);
    finish(weighted, states, ending, staging);
  }

 private:
  using Rows = WarpRows<Config>;
  using Rows::head, Rows::is_real, Rows::missing_rows, Rows::own, Rows::partial_row, Rows::token;
  using Rows::job_, Rows::work_;
  using States = SoftmaxState[tile::kThreadRows];
  using RowFactors = float[tile::kThreadRows];

  // What finished rows need of their work.
  struct Ending {
    float sinks[tile::kThreadRows];
    float out_factor;
    int sequence;
    int first_token;
    int first_head;
    bool takes_tma;
  };

  SOFTFUSE_DEVICE Ending load_ending() const {
    Ending ending{{-kInfinity, -kInfinity},
                  Config::kIsPaged ? work_.out_factor : 1,
                  job_.problem.batch.outer_index(work_.sequence),
                  token(0),
                  head(0),
                  false};
    const bool has_sinks = work_.has_sinks(job_.problem);
    if (Rows::kHasSinksAtHand || has_sinks) {
      for (int row = 0; row < tile::kThreadRows; ++row) {
        const float sink = Rows::sink(own(row));
        if (has_sinks) ending.sinks[row] = sink;
      }
    }
    if constexpr (requires { Config::takes_tma(job_, work_); }) {
      ending.takes_tma = Config::takes_tma(job_, work_) & (missing_rows() <= 0);
    }
    return ending;
  }

  SOFTFUSE_DEVICE const Partials& partials() const { return job_.schedule.partials; }
  SOFTFUSE_DEVICE SoftmaxState& partial_state(int row) const {
    return partials().state(partial_row(own(row)), part_);
  }
  SOFTFUSE_DEVICE int first_column() const { return part_ * Config::kOwnColumns; }

  // Calls `use(pair in memory, index of its first element)` along one of the thread's rows.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_partial_pair(int row, Use use) const {
    float* const first = partials().weighted_row(partial_row(own(row))) + first_column() +
                         fragment_first_column(hw::lane());
#pragma unroll
    for (int i = 2 * row; i < Weighted::kCount; i += 4) {
      use(reinterpret_cast<float2*>(first + element_column(i)), i);
    }
  }

  SOFTFUSE_DEVICE void set_aside(const Weighted& weighted, const States& states) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (!is_real(own(row))) continue;
      if (fragment_first_column(hw::lane()) == 0) partial_state(row) = states[row];
      for_each_partial_pair(row, [&](float2* pair, int i) {
        *pair = {weighted.values[i], weighted.values[i + 1]};
      });
    }
  }

  // The same warp set them aside.
  SOFTFUSE_DEVICE void take_up(Weighted& weighted, States& states) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (!is_real(own(row))) continue;
      const Shares shares = states[row].add(partial_state(row));
      for_each_partial_pair(row, [&](const float2* pair, int i) {
        const float2 sums = *pair;
        weighted.values[i] = weighted.values[i] * shares.own + sums.x * shares.other;
        weighted.values[i + 1] = weighted.values[i + 1] * shares.own + sums.y * shares.other;
      });
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void finish(const Weighted& weighted, const States& states, const Ending& ending,
                              Staging& staging) const {
    const auto& sinks = ending.sinks;
    const JoinedSoftmax totals[] = {join(states[0], SoftmaxState::of_term(sinks[0])),
                                    join(states[1], SoftmaxState::of_term(sinks[1]))};
    const float out_factor = ending.out_factor;
    const RowFactors factors = {totals[0].factor_a * out_factor, totals[1].factor_a * out_factor};
    if constexpr (std::is_same_v<typename Config::Given, float>) {
      store_floats(weighted, factors);
    } else {
      store_narrowed(weighted, factors, ending, staging);
    }

    // Last, since the fence before a TMA store would wait for it.
    if (job_.results.lse) store_lse((hw::lane() & 1) == 0 ? totals[0].state : totals[1].state);
  }

  // Four lanes know both of a thread's rows. Two store an lse each, and two its residual.
  SOFTFUSE_DEVICE void store_lse(SoftmaxState state) const {
    const int row = own(hw::lane() & 1);
    const auto store_if = [&](bool is_due, const View<3>& values, float value) {
      float* address = &values.element<float>(work_.sequence.index, head(row), token(row));
      if (is_due && is_real(row) && part_ == 0) __stcs(address, value);
    };
    store_if((hw::lane() & 2) == 0, job_.results.lse, state.lse());
    if (!Config::kIsPaged && job_.results.lse_residual) {
      store_if((hw::lane() & 2) != 0, job_.results.lse_residual, state.lse_residual());
    }
  }

  SOFTFUSE_DEVICE std::byte* out_address(int row, int column) const {
    const int sequence = job_.problem.batch.outer_index(work_.sequence);
    return is_real(row) ? job_.results.out.at(sequence, token(row), head(row), column) : nullptr;
  }

  SOFTFUSE_DEVICE void store_floats(const Weighted& weighted, const RowFactors& factors) const {
    tile::store_floats(weighted, factors, job_.problem.dim_v - first_column(),
                       job_.out_takes_packets, job_.results.out.stride_bytes[3],
                       [&](int row) { return out_address(row, first_column()); });
  }

  SOFTFUSE_DEVICE void store_narrowed(const Weighted& weighted, const RowFactors& factors,
                                      const Ending& ending, Staging& staging) const {
    const View<4>& out = job_.results.out;
    const bool is_fp8 = Config::kIsPaged && is_float8(out.dtype);
#pragma unroll
    for (int first = 0; first < Config::kOwnColumns; first += Staging::kWidth) {
      const int column = first_column() + first;
      if (is_fp8) {
        staging.fill(weighted, first, factors, [&](float low, float high) {
          return hw::pack_fp8(out.dtype == DType::kFloat8E4M3, low, high);
        });
      } else {
        staging.fill(weighted, first, factors, [](float low, float high) {
          return hw::pack<typename Config::Given>(low, high);
        });
      }
      if constexpr (requires { Config::out_map(job_); }) {
        if (ending.takes_tma) {
          const Range tokens{ending.first_token, ending.first_token};
          staging.send(Config::out_map(job_), {ending.sequence, tokens, ending.first_head, 0},
                       column);
          continue;
        }
      }
      staging.copy(greater(missing_rows(), 0), job_.problem.dim_v - column, is_fp8,
                   job_.out_takes_packets, out.stride_bytes[3],
                   [&](int row) { return out_address(row, column); });
    }
  }

  int part_;
};

}  // namespace softfuse::gpu
