// A work tile, with what the thread that fetches it has time to compute and the others have not.
#pragma once

#include "arch/cuda/attention/params.h"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/ptx/warp.cuh"
#include "arch/cuda/team.cuh"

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

template <class Config>
inline constexpr bool kHasLists = has_lists(Config::kScores);
template <class Config>
inline constexpr bool kHasDropout = has_dropout(Config::kScores) && !Config::kIsPaged;

// A short call waits for each line of them, so a kernel asks only for those that it can use.
template <class Config>
SOFTFUSE_DEVICE void prefetch_parameters(const CommonParams& params) {
  constexpr size_t kBytes = sizeof(params) - (kHasLists<Config> ? 0 : AttentionProblem::kRareBytes);
  ptx::prefetch_parameters(reinterpret_cast<const std::byte(&)[kBytes]>(params));
}

// The key in the first column of a part of a block.
template <class Config>
SOFTFUSE_DEVICE int first_key_of_part(Range keys) {
  return Config::first_key_of(keys) +
         (Config::kBlockKeys - Config::kBlockKeys / Config::kBlockParts);
}

struct alignas(16) WorkTile : Work {
  SOFTFUSE_DEVICE bool is_end() const { return blocks.count == 0; }

  // An invalid sequence's are NaN.
  SOFTFUSE_DEVICE bool has_sinks(const AttentionProblem& problem) const {
    return problem.sinks || sequence.kind == Sequence::Kind::kInvalid;
  }

  // After `find_work`.
  template <class Config>
  SOFTFUSE_DEVICE void complete(const AttentionProblem& problem) {
    missing_rows = (shape.tokens - queries.size()) << shape.heads_log2;
    resumes = false;
    has_bad_page = false;
    if constexpr (Config::kHasScales) scales.key = problem.key_scale.of(kv_head);
    if constexpr (Config::kIsPaged) scales.out = problem.out_factor(kv_head);
    if constexpr (kHasLists<Config>) {
      blocks.list = nullptr;
      blocks.last_partial_bits = ~0U;
    }
    if (kHasDropout<Config> && problem.dropout) dropout = problem.dropout.hashes_of(sequence.index);
  }

  // Narrows the work to one segment of its keys, and returns the next, or 0 after the last. Each
  // but the last flushes its accumulator, and each but the first adds what was flushed.
  SOFTFUSE_DEVICE int take_segment(const CommonParams& params, Worker worker, int block_keys,
                                   int segment) {
    const int segments = ceil_div(blocks.count, worker.segment_blocks);
    const int next = segment + 1 < segments ? segment + 1 : 0;
    link_segment(params, worker, segment, next);
    blocks.take(params.problem.mask.band, sequence, queries, blocks.keys, segment, segments,
                block_keys);
    return next;
  }

  // The same by a whole warp, for a tile that lists its blocks. A segment is as many as the list
  // holds, and is known by its first key.
  template <class Config>
  SOFTFUSE_DEVICE ListHeader list_segment(const CommonParams& params, Worker worker,
                                          int tile_in_hand, int segment) {
    const KeyLists& lists = params.schedule.lists;
    ListedBlock* const list = segment == 0 ? lists.first_of(*this) : lists.later_of(tile_in_hand);
    ListHeader header;
    if (segment == 0) {
      header = lists.headers[list_index];
      const KeySpans& spans = params.problem.mask.spans;
      if (spans.count > 0) {
        const int query = queries.begin + ptx::lane() * (queries.size() - 1) / 31;
        ptx::prefetch(spans.values.at(sequence.index, sequence.queries.begin + query));
      }
    } else [[unlikely]] {
      const KeyListShape shape{Config::kBlockKeys / Config::kBlockParts, lists.shape.alignment,
                               lists.shape.capacity};
      header =
          list_key_blocks<Warp>({params.problem.mask, sequence, first_head, queries, shape, list},
                                list, Config::kBlockParts, {segment, blocks.keys.end});
    }
    if (ptx::lane() == 0) {
      blocks.take(list, header.blocks);
      if (segment > 0 || header.rest > 0) link_segment(params, worker, segment, header.rest);
    }
    return header;
  }

  int missing_rows;  // Before the first query of a short tile
  bool resumes;      // Its partial rows hold the sums over earlier keys.
  // Set by whoever loads the keys, before it hands them on. The rows then turn into NaN.
  mutable bool has_bad_page;
  // Some kernels have no byte of shared memory to spare.
  struct Scales {
    float key;  // For FP8 pages
    float out;
  };
  union {
    Scales scales;          // For pages
    DropoutHashes dropout;  // For tensors
  };

 private:
  SOFTFUSE_DEVICE void link_segment(const CommonParams& params, Worker worker, int segment,
                                    int next) {
    if (!is_partial) partial = own_rows(params, worker);
    is_partial |= next > 0;
    resumes = segment > 0;
  }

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
