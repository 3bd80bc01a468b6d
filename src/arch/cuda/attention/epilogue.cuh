// The epilogue of a warp's rows, once their keys run out. It writes a result, or partial rows.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/cuda/tile/store.cuh"

namespace softfuse::cuda {

template <class Config>
class Epilogue : WarpRows<Config> {
 public:
  using Accum = tile::Accumulator<Config::kOwnColumns>;
  using Staging = typename Config::Staging;

  // `part` counts the accumulator's widths that lie before it in a row.
  SOFTFUSE_DEVICE Epilogue(const WarpRows<Config>& rows, int part)
      : WarpRows<Config>(rows), part_(part) {}

  SOFTFUSE_DEVICE void store(Accum& accum, const auto& softmax, Staging& staging) const {
    // Each load from shared memory takes long, so these wait together.
    const bool has_bad_page = Config::kIsPaged && work_.has_bad_page;
    const bool resumes = work_.resumes;
    const bool is_partial = work_.is_partial;
    const Ending ending = load_ending();
    States states = {softmax.state(0), softmax.state(1)};
    if (missing_rows() >= kWarpRows) return;
    if (has_bad_page) states[0].sum = states[1].sum = kNaN;
    if (resumes) add_flushed(accum, states);
    if (is_partial) return flush(accum, states);
    finish(accum, states, ending, staging);
  }

 private:
  using Rows = WarpRows<Config>;
  using Rows::head, Rows::is_real, Rows::missing_rows, Rows::own, Rows::partial_row, Rows::token;
  using Rows::params_, Rows::work_;
  using States = SoftmaxState[tile::kThreadRows];
  using RowFactors = float[tile::kThreadRows];

  // What finished rows need of their work tile.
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
                  Config::kIsPaged      ? work_.scales.out
                  : kHasDropout<Config> ? params_.problem.dropout.factor
                                        : 1,
                  params_.problem.batch.outer_index(work_.sequence),
                  token(0),
                  head(0),
                  false};
    const bool has_sinks = work_.has_sinks(params_.problem);
    if (Rows::kHasSinksAtHand || has_sinks) {
      for (int row = 0; row < tile::kThreadRows; ++row) {
        const float sink = Rows::sink(own(row));
        if (has_sinks) ending.sinks[row] = sink;
      }
    }
    if constexpr (requires { Config::takes_tma(params_, work_); }) {
      ending.takes_tma = Config::takes_tma(params_, work_) & (missing_rows() <= 0);
    }
    return ending;
  }

  SOFTFUSE_DEVICE const Partials& partials() const { return params_.schedule.partials; }
  SOFTFUSE_DEVICE SoftmaxState& partial_state(int row) const {
    return partials().state(partial_row(own(row)), part_);
  }
  SOFTFUSE_DEVICE int first_column() const { return part_ * Config::kOwnColumns; }

  // Calls `use(pair in memory, index of its first element)` along one of the thread's rows.
  SOFTFUSE_DEVICE void for_each_partial_pair(int row, auto use) const {
    float* const first = partials().accum_row(partial_row(own(row))) + first_column() +
                         fragment_first_column(ptx::lane());
#pragma unroll
    for (int i = 2 * row; i < Accum::kCount; i += 4) {
      use(reinterpret_cast<float2*>(first + element_column(i)), i);
    }
  }

  SOFTFUSE_DEVICE void flush(const Accum& accum, const States& states) const {
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (!is_real(own(row))) continue;
      if (fragment_first_column(ptx::lane()) == 0) partial_state(row) = states[row];
      for_each_partial_pair(row, [&](float2* pair, int i) {
        *pair = {accum.values[i], accum.values[i + 1]};
      });
    }
  }

  // The same warp flushed them.
  SOFTFUSE_DEVICE void add_flushed(Accum& accum, States& states) const {
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (!is_real(own(row))) continue;
      const Shares shares = states[row].add(partial_state(row));
      for_each_partial_pair(row, [&](const float2* pair, int i) {
        const float2 sums = *pair;
        accum.values[i] = accum.values[i] * shares.own + sums.x * shares.other;
        accum.values[i + 1] = accum.values[i + 1] * shares.own + sums.y * shares.other;
      });
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void finish(const Accum& accum, const States& states, const Ending& ending,
                              Staging& staging) const {
    const auto& sinks = ending.sinks;
    const CombinedSoftmax totals[] = {combine(states[0], SoftmaxState::of_term(sinks[0])),
                                      combine(states[1], SoftmaxState::of_term(sinks[1]))};
    const float out_factor = ending.out_factor;
    const RowFactors factors = {totals[0].factor_a * out_factor, totals[1].factor_a * out_factor};
    if constexpr (std::is_same_v<typename Config::Input, float>) {
      store_floats(accum, factors);
    } else {
      store_narrowed(accum, factors, ending, staging);
    }

    // Last, since the fence before a TMA store would wait for it.
    if (params_.results.lse) store_lse((ptx::lane() & 1) == 0 ? totals[0].state : totals[1].state);
  }

  // Four lanes know both of a thread's rows. Two store an lse each, and two its residual.
  SOFTFUSE_DEVICE void store_lse(SoftmaxState state) const {
    const int row = own(ptx::lane() & 1);
    const auto store_if = [&](bool is_due, const View<3>& values, float value) {
      float* address = &values.element<float>(work_.sequence.index, head(row), token(row));
      if (is_due && is_real(row) && part_ == 0) __stcs(address, value);
    };
    store_if((ptx::lane() & 2) == 0, params_.results.lse, state.lse());
    if (!Config::kIsPaged && params_.results.lse_residual) {
      store_if((ptx::lane() & 2) != 0, params_.results.lse_residual, state.lse_residual());
    }
  }

  SOFTFUSE_DEVICE std::byte* out_address(int row, int column) const {
    const int sequence = params_.problem.batch.outer_index(work_.sequence);
    return is_real(row) ? params_.results.out.at(sequence, token(row), head(row), column) : nullptr;
  }

  SOFTFUSE_DEVICE void store_floats(const Accum& accum, const RowFactors& factors) const {
    tile::store_floats(accum, factors, params_.problem.dim_v - first_column(),
                       params_.out_is_vectorized, params_.results.out.stride_bytes[3],
                       [&](int row) { return out_address(row, first_column()); });
  }

  SOFTFUSE_DEVICE void store_narrowed(const Accum& accum, const RowFactors& factors,
                                      const Ending& ending, Staging& staging) const {
    const View<4>& out = params_.results.out;
    const bool is_fp8 = Config::kIsPaged && is_float8(out.dtype);
#pragma unroll
    for (int first = 0; first < Config::kOwnColumns; first += Staging::kWidth) {
      const int column = first_column() + first;
      if (is_fp8) {
        staging.fill(accum, first, factors, [&](float low, float high) {
          return ptx::pack_fp8(out.dtype == DType::kFloat8E4M3, low, high);
        });
      } else {
        staging.fill(accum, first, factors, [](float low, float high) {
          return ptx::pack<typename Config::Input>(low, high);
        });
      }
      if constexpr (requires { Config::out_map(params_); }) {
        if (ending.takes_tma) {
          const Range tokens{ending.first_token, ending.first_token};
          staging.send(Config::out_map(params_), {ending.sequence, tokens, ending.first_head, 0},
                       column);
          continue;
        }
      }
      staging.copy(max(missing_rows(), 0), params_.problem.dim_v - column, is_fp8,
                   params_.out_is_vectorized, out.stride_bytes[3],
                   out_address(tile::lane_row(), column));
    }
  }

  int part_;
};

}  // namespace softfuse::cuda
