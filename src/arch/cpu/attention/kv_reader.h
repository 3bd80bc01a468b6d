// Brings a work item's keys or values into a thread's scratch as floats, one block at a time.
#pragma once

#include "arch/cpu/attention/kernel.h"
#include "arch/cpu/prefetch.h"
#include "arch/cpu/widen.h"
#include "ops/attention/kv_source.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

class KvReader {
 public:
  explicit KvReader(const TileTask& task) : task_(task), problem_(task.problem) {}

  void start() { expect(problem_.k, problem_.dim, 0); }

  // After that, these two are called in turn, for each block in order.
  void read_keys(int block) {
    read(problem_.k, problem_.dim, problem_.scaled_keys);
    expect(problem_.v, problem_.dim_v, block);
  }
  void read_values(int block) {
    read(problem_.v, problem_.dim_v, problem_.scaled_values);
    expect(problem_.k, problem_.dim, block + 1);
  }

  void prefetch(int rows) { ahead_.advance(rows); }

 private:
  // Page ids have been checked.
  void expect(const View<4>& tensor, int columns, int block) {
    const Work& work = task_.work;
    const Range keys =
        block < work.blocks.count ? work.blocks.keys_of<true>(block, kBlockKeys) : Range{};
    const auto aim = [&](auto source) {
      ahead_.aim(keys.size(), columns * size_of(tensor.dtype), [&](int i) {
        const KeyPlace place = places_[i] = source.find(problem_, work.sequence, keys.begin + i);
        return tensor.at(place.page, place.slot, work.kv_head);
      });
    };
    problem_.pages ? aim(PagedKv{}) : aim(TensorKv{});
  }

  void read(const View<4>& tensor, int columns, const ScaledRows& scaled) const {
    widen_rows(tensor, ahead_.rows(), scaled.scales ? scaled.fp8_columns : columns,
               task_.scratch.block, block_pitch(problem_));
    if (scaled.scales) dequantise(scaled, columns);
  }

  void dequantise(const ScaledRows& scaled, int columns) const {
    const int group = scaled.scales.group_columns.value();
    const int kv_head = task_.work.kv_head;
    float* row = task_.scratch.block;
    for (const KeyPlace place : std::span(places_, ahead_.rows().size())) {
      for (int first = 0; first < scaled.fp8_columns; first += group) {
        const auto scale = load_from<float>(scaled.scales.at(place, kv_head, first));
        for (int column = first; column < first + group; ++column) row[column] *= scale;
      }
      widen_row(scaled.rope, scaled.rope.at(place.page, place.slot, kv_head),
                columns - scaled.fp8_columns, row + scaled.fp8_columns);
      row += block_pitch(problem_);
    }
  }

  const TileTask& task_;
  const AttentionProblem& problem_;
  Prefetcher<kBlockKeys> ahead_;
  KeyPlace places_[kBlockKeys];  // Of those rows
};

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
