// A warp's 16 rows of one block: from dot products to P, and on to dS.
#pragma once

#include "arch/cuda/attention_backward/warp_tile.cuh"
#include "base/tanh.h"

namespace softfuse::backward {

// Values that wait for a GEMM. Those of 16-bit attention are rounded, to save registers.
template <class Input, int kColumns>
struct Packed : tile::Operand<Input, kColumns> {
  SOFTFUSE_DEVICE void set(const tile::Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < source.kCount; i += 2)
      this->pairs[i / 2] = ptx::pack<Input>(source.values[i], source.values[i + 1]);
  }
  SOFTFUSE_DEVICE float operator[](int i) const {
    return ptx::unpack<Input>(this->pairs[i / 2], i % 2);
  }
  SOFTFUSE_DEVICE uint32_t pair(int i) const { return this->pairs[i / 2]; }
};

template <int kColumns>
struct Packed<float, kColumns> {
  SOFTFUSE_DEVICE void set(const tile::Accumulator<kColumns>& source) { kept = source; }
  SOFTFUSE_DEVICE void keep(const tile::ColumnMask& mask) { kept.keep(mask, 0); }
  SOFTFUSE_DEVICE float operator[](int i) const { return kept.values[i]; }
  SOFTFUSE_DEVICE float2 pair(int i) const { return {kept.values[i], kept.values[i + 1]}; }

  tile::Accumulator<kColumns> kept;
};

// `lse` and `delta` take a thread's row, and columns past its first. For 16 bits the lse is in
// units of ln 2, so that one instruction gives the exponent.
template <class Input, int kColumns, Side kSide, cuda::Scores kScores>
class Probs {
 public:
  using Block = tile::Accumulator<kColumns>;
  using WarpTile = backward::WarpTile<kColumns, kSide, kScores>;

  // These two come first. Unless a block is new, its mask is that of the last step.
  SOFTFUSE_DEVICE void find_mask(const WarpTile& warp_tile, bool is_new = true) {
    if (kLists && warp_tile.is_partial && is_new) mask_ = warp_tile.mask();
  }
  SOFTFUSE_DEVICE void find_survivors(const WarpTile& warp_tile) {
    if (has_dropout(warp_tile)) survivors_ = warp_tile.survivors();
  }
  SOFTFUSE_DEVICE void prepare(const WarpTile& warp_tile) {
    find_mask(warp_tile);
    find_survivors(warp_tile);
  }

  SOFTFUSE_DEVICE void take(Block& dots, const WarpTile& warp_tile, auto lse) {
    take(dots, warp_tile, lse, [] {});
  }

  // After `await()`, a kernel for `kBiased` has scores in `dots`, and the others dot products.
  SOFTFUSE_DEVICE void take(Block& dots, const WarpTile& warp_tile, auto lse, auto await) {
    const ScoreModifier& modifier = warp_tile.params.problem.modifier;
    // The jump over this rare case costs nothing while the GEMM runs.
    if (kIsPlain && warp_tile.has_references) {
      await();
      subtract_references(dots, warp_tile);
    } else {
      await();
    }
    if constexpr (kHasModifier) {
      // The derivative of a key that holds NaN.
      if (kLists && warp_tile.is_partial && modifier.has_derivative()) dots.keep(mask_, 0);
      ScoreTile view{{}, warp_tile, dots, derivatives_, {}};
      for (int term = 0; term < kHeadTerms; ++term) {
        view.head_terms[term] = modifier.head_term(term, warp_tile.work.view.index, warp_tile.head);
      }
      modifier.template apply<kIsGeneral>(view);
    }
    if (!kIsPlain && warp_tile.has_references) subtract_references(dots, warp_tile);
    const float scale = (kIsPlain ? modifier.scale : 1) * (kIsFloat ? 1 : kLog2E);
    dots.update([&](float dot, int row, int column) {
      return ptx::exp2(fmaf(dot, scale, -lse(row, column)) * (kIsFloat ? kLog2E : 1));
    });
    if (warp_tile.is_partial) dots.keep(kLists ? mask_ : warp_tile.mask(), 0);
    probs_.set(dots);
  }

  // What dV is made of. The rate of keeping is left to the end.
  SOFTFUSE_DEVICE auto after_dropout(const WarpTile& warp_tile) const {
    auto kept = probs_;
    if (has_dropout(warp_tile)) kept.keep(survivors_);
    return kept;
  }

  // Visits all that `differentiate` needs, four registers at a time.
  SOFTFUSE_DEVICE void for_each_quad(auto visit) {
#pragma unroll
    for (int i = 0; i < probs_.kPairs; i += 4) {
      visit(probs_.pairs + i);
      if constexpr (kHasModifier) visit(derivatives_.pairs + i);
    }
  }

  // Turns dP = dO V^T into dS. The scale is left to the end.
  SOFTFUSE_DEVICE void differentiate(Block& dp, const WarpTile& warp_tile, auto delta,
                                     bool counts = true) const {
    // A value that no query keeps may hold NaN.
    if (kLists && warp_tile.is_partial) dp.keep(mask_, 0);
    if (has_dropout(warp_tile)) dp.keep(survivors_, 0);
    const float ds_scale = kIsFloat16 ? warp_tile.ds_scale : 1;
    const float factor = ds_scale * (kHasDropout ? warp_tile.params.problem.dropout.factor : 1);
#pragma unroll
    for (int i = 0; i < Block::kCount; ++i) {
      float& value = dp.values[i];
      const float own = delta(element_row(i), element_column(i));
      value = probs_[i] *
              (kIsFloat16 || kHasDropout ? fmaf(value, factor, -own * ds_scale) : value - own);
    }
    if constexpr (kHasModifier) {
      if (kIsGeneral && kSide == Side::kKeys && warp_tile.params.tiles_add_to_bias() && counts)
        add_to_bias(dp, warp_tile);
      if (!warp_tile.params.problem.modifier.has_derivative()) return;
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i) dp.values[i] *= derivatives_[i];
    }
  }

 private:
  static constexpr bool kIsPlain = are_dot_products(kScores);
  static constexpr bool kLists = has_lists(kScores);
  static constexpr bool kHasDropout = cuda::has_dropout(kScores);
  static constexpr bool kHasModifier = has_modifier(kScores);
  static constexpr bool kIsGeneral = kScores == cuda::Scores::kGeneral;
  static constexpr bool kIsFloat = std::is_same_v<Input, float>;
  static constexpr bool kIsFloat16 = std::is_same_v<Input, Float16>;

  static SOFTFUSE_DEVICE bool has_dropout(const WarpTile& warp_tile) {
    return kHasDropout && warp_tile.params.problem.dropout;
  }

  // A plain score is rounded as the forward pass rounded its maximum, so those two cancel exactly.
  // Rows without a reference keep their bits.
  static SOFTFUSE_DEVICE void subtract_references(Block& dots, const WarpTile& warp_tile) {
    const Work& work = warp_tile.work;
    const float scale = kIsPlain ? warp_tile.params.problem.modifier.scale : 1;
    const auto subtract = [&](auto reference_of) {
      dots.update([&](float dot, int row, int column) {
        const float reference = reference_of(row, column);
        return reference == 0 ? dot : SplitLse::relative(__fmul_rn(dot, scale), reference) / scale;
      });
    };
    if constexpr (kSide == Side::kKeys) {
      const float* references =
          warp_tile.params.references_of(warp_tile.head, warp_tile.query_block()) +
          fragment_first_column(ptx::opaque(ptx::lane()));
      subtract([&](int /*row*/, int column) { return references[column]; });
    } else {
      const auto of_row = [&](int own) {
        const int from_end = work.view.queries.size() - 1 - max(warp_tile.row(own), 0);
        return warp_tile.params.reference(warp_tile.head, work.first_query_block, from_end);
      };
      const float references[] = {of_row(0), of_row(1)};
      subtract([&](int row, int /*column*/) { return references[row]; });
    }
  }

  // A score that does not exist has P = 0, but its dS may be NaN.
  static SOFTFUSE_DEVICE void add_to_bias(Block& ds, const WarpTile& warp_tile) {
    const double factor = warp_tile.params.bias_factor() *
                          (kIsFloat16 ? 1 / (kFloat16PScale * warp_tile.ds_scale) : 1);
    const int first = warp_tile.first_column();
    ds.update([&](float gradient, int row, int column) {
      if (warp_tile.row(row) >= 0 && first + column >= 0) {
        warp_tile.params.add_to_bias(gradient * factor, warp_tile.work.view.index, warp_tile.head,
                                     first + column, warp_tile.row(row));
      }
      return gradient;
    });
  }

  // The tile that `ScoreModifier::apply` asks for.
  struct ScoreTile : ScoreTileDefaults {
    SOFTFUSE_DEVICE void update(auto change) { scores.update(change); }
    SOFTFUSE_DEVICE void set_derivative(auto derivative) {
      Block copy = scores;
      copy.update(derivative);
      derivatives.set(copy);
    }
    SOFTFUSE_DEVICE void tanh(float scale, float /*cap*/) {
      update([=](float dot, int, int) {
        return kIsFloat ? precise_tanh(dot * scale) : ptx::tanh(dot * scale);
      });
    }
    SOFTFUSE_DEVICE float head_term(int term, int /*row*/) const { return head_terms[term]; }
    SOFTFUSE_DEVICE float distance(int row, int column) const {
      const int64_t position = warp_tile.work.view.position(warp_tile.row(row));
      return fabsf(static_cast<float>(position - warp_tile.first_column()) -
                   static_cast<float>(column));
    }

    // Rows and columns before the first read the first, and are masked afterwards.
    SOFTFUSE_DEVICE auto bias() const {
      const View<4>& terms = warp_tile.params.problem.modifier.bias;
      constexpr int kRowAxis = kSide == Side::kKeys ? 3 : 2;
      const auto start = [&](int row) {
        return terms.at(warp_tile.work.view.index, warp_tile.head) +
               max(warp_tile.row(row), 0) * terms.stride_bytes[kRowAxis];
      };
      return [upper = start(0), lower = start(1), first = warp_tile.first_column(),
              stride_bytes = terms.stride_bytes[5 - kRowAxis]](int row, int column, auto load) {
        return load((row == 0 ? upper : lower) + max(first + column, 0) * stride_bytes);
      };
    }

    const WarpTile& warp_tile;
    Block& scores;
    Packed<Input, kColumns>& derivatives;
    float head_terms[kHeadTerms];
  };

  Packed<Input, kColumns> probs_;
  Packed<Input, kColumns> derivatives_;
  tile::ColumnMask mask_;
  tile::ColumnMask survivors_;
};

}  // namespace softfuse::backward
