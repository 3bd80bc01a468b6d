// A work tile, with what the thread that fetches it has time to compute and the others have not.
#pragma once

#include "arch/cuda/attention/params.h"
#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::cuda {

// A worker is a persistent CTA, or a cluster of them.
struct Worker {
  int index;
  int rows;
  int segment_blocks;  // The most in a segment, which is a run of keys between two flushes
};

// `own` is the worker's index, plus the number of workers for each tile that it has had. The first
// tile too comes from the counter, since another stream may keep a CTA from becoming resident,
// unless the plan says otherwise.
SOFTFUSE_DEVICE int fetch_work_index(const Schedule& schedule, int own) {
  if (schedule.plan == nullptr) return own;
  if (schedule.is_planned() && own < schedule.workers && schedule.plan->workers_own_first_tiles)
    return own;
  return atomicAdd(&schedule.plan->work_counter, 1);
}

struct alignas(16) WorkTile : Work {
  SOFTFUSE_DEVICE bool is_end() const { return blocks.count == 0; }

  // An invalid sequence's are NaN.
  SOFTFUSE_DEVICE bool has_sinks(const AttentionProblem& problem) const {
    return problem.sinks || sequence.kind == Sequence::Kind::kInvalid;
  }

  // After `find_work`.
  template <class Kv>
  SOFTFUSE_DEVICE void complete(const AttentionProblem& problem) {
    missing_rows = (shape.tokens - queries.size()) << shape.heads_log2;
    resumes = false;
    has_bad_page = false;
    if constexpr (Kv::kHasScales) key_scale = problem.key_scale.of(kv_head);
    if constexpr (Kv::kIsPaged) out_factor = problem.out_factor(kv_head);
  }

  // Narrows the work to one segment of its keys, and returns the next, or 0 after the last. Each
  // but the last flushes its accumulator, and each but the first adds what was flushed.
  SOFTFUSE_DEVICE int take_segment(const CommonParams& params, Worker worker, int block_keys,
                                   int segment) {
    const int segments = ceil_div(blocks.count, worker.segment_blocks);
    const int next = segment + 1 < segments ? segment + 1 : 0;
    if (!is_partial) partial = own_rows(params, worker);
    is_partial |= next > 0;
    resumes = segment > 0;
    const Mask mask = params.problem.mask;
    blocks.take(mask, sequence, queries, blocks.keys, segment, segments, block_keys);
    return next;
  }

  int missing_rows;  // Before the first query of a short tile
  bool resumes;      // Its partial rows hold the sums over earlier keys.
  // Set by whoever loads the keys, before it hands them on. The rows then turn into NaN.
  mutable bool has_bad_page;
  float key_scale;   // For FP8 pages
  float out_factor;  // For any pages

 private:
  SOFTFUSE_DEVICE PartialPlace own_rows(const CommonParams& params, Worker worker) const {
    const int first = params.schedule.split_row_limit;
    if (params.flushes_by_worker) return {first + worker.index * worker.rows, shape.heads()};
    const Batch& batch = params.problem.batch;
    const int query =
        batch.outer_index(sequence) * batch.queries.tokens + sequence.queries.begin + queries.begin;
    return {first + query * params.problem.heads + first_head, params.problem.heads};
  }
};

}  // namespace softfuse::cuda
