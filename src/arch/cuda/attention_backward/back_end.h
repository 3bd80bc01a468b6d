// What all kinds of tiles on a GPU have in common.
#pragma once

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/cuda/device.h"
#include "arch/cuda/repack.h"
#include "ops/attention/backward/back_end.h"

namespace softfuse::backward {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const AttentionProblem& problem, const Hardware& hardware, const Context& context)
      : problem_(problem), hardware_(hardware), context_(context) {}

  Scaling scaling() const override;
  void run(const AuxKernel& kernel, int64_t items) const override;
  void copy_operands() const override {
    for (const cuda::Repack& operand : operands_) operand.run(context_.stream);
  }

  // A side's two operands are q and dO, or k and v. Each is copied if the tiles cannot read it.
  const cuda::Repack* operands_of(Side side) const {
    return operands_ + (side == Side::kKeys ? 2 : 0);
  }

 protected:
  // A worker holds `tiles_in_hand` at once.
  void plan_lists(TileLists& lists, const Schedule& schedule, int block_rows, int workers,
                  int tiles_in_hand, Workspace& workspace) const {
    lists.capacity = list_capacity(problem_, schedule, block_rows);
    lists.workers = workers;
    workspace.reserve(lists.blocks, lists.capacity * workers * tiles_in_hand);
  }

  // Where the cleared bytes end, since it adds to them. Returns whether the tiles will be sorted.
  bool plan_order(TileLists& lists, const Schedule& schedule, Memory& memory) const {
    constexpr int kFewTiles = 16;  // In a short sequence no tile is long.
    constexpr int kMaxSortedTiles = 1 << 24;
    if (!problem_.mask.needs_lists() || schedule.work_count > kMaxSortedTiles ||
        problem_.batch.keys.longest() / kFewTiles < schedule.tiles.rows.value())
      return false;
    memory.reserve(lists.load, 1);
    memory.cleared_bytes = memory.used();
    memory.reserve(lists.steps, schedule.work_count);
    memory.reserve(lists.order, schedule.work_count);
    return true;
  }

  void plan_operands(const CommonParams& params, Workspace& workspace, cuda::RowReader reader) {
    operands_[0].plan(problem_.q, problem_.query_shape(problem_.dim), workspace, reader);
    operands_[1].plan(params.upstream.out, problem_.query_shape(problem_.dim_v), workspace, reader);
    operands_[2].plan(problem_.k, problem_.key_shape(problem_.dim), workspace, reader);
    operands_[3].plan(problem_.v, problem_.key_shape(problem_.dim_v), workspace, reader);
  }

  const AttentionProblem& problem_;
  const Hardware& hardware_;
  cuda::DeviceGuard guard_{hardware_.device.index};
  DType dtype_ = problem_.q.dtype;
  const Context& context_;
  cuda::Repack operands_[4];
};

}  // namespace softfuse::backward
