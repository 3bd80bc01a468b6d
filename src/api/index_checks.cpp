#include "api/index_checks.h"

#include "api/host_reader.h"
#include "base/errors.h"
#include "ops/attention/offset_faults.h"

namespace softfuse {
namespace {

// `side` is 'q' or 'k'.
void check_max(int64_t length, const Offsets& offsets, char side, int sequence) {
  require(length <= offsets.max_length, "max_seqlen_", side, " is ", offsets.max_length,
          "; it must be at least ", length, ", the length of sequence ", sequence);
}

void check_offsets(const Offsets& offsets, char side) {
  require(offsets[0] == 0, "cu_seqlens_", side, "[0] is ", offsets[0], "; it must be 0");
  for (int i = 0; i < offsets.sequences; ++i) {
    const int64_t begin = offsets[i];
    const int64_t end = offsets[i + 1];
    require(begin <= end && end <= offsets.tokens, "cu_seqlens_", side, '[', i + 1, "] is ", end,
            "; it must be from the offset before it, ", begin, ", to the ", offsets.tokens,
            " tokens of ", side);
    check_max(end - begin, offsets, side, i);
  }
}

void check_pages(const Batch& batch, const PageTable& pages, Band band) {
  for (int i = 0; i < batch.size(); ++i) {
    const int64_t length = batch.key_length(i);
    require(batch.keys.in_range(length), "sequence ", i, " has ", length,
            " keys, its new tokens included; it must have from 0 to ", batch.keys.tokens,
            ", which its pages hold");
    check_max(length, batch.keys, 'k', i);

    const Sequence sequence = sequence_of(batch, i, {});
    if (sequence.queries.size() == 0 || length == 0) continue;
    const int first_live = band.visible(sequence.position(0), sequence.keys.size()).begin;
    for (int entry = pages.page_size.quotient(first_live);
         entry <= (length - 1) / pages.page_size.value(); ++entry) {
      const int64_t page = pages.ids.load_index(i, entry);
      require(0 <= page && page < pages.page_count, "block_table[", i, ", ", entry, "] is ", page,
              "; it must be one of the cache's ", pages.page_count, " pages");
    }
  }
}

}  // namespace

void check_indices(const AttentionProblem& problem, Device device, const Context& context) {
  HostReader reader(device, context);
  if (!problem.batch.is_packed() || !reader.may_read()) return;

  Batch batch = problem.batch;
  batch.queries.values = reader.read(batch.queries.values, {batch.size() + 1});
  check_offsets(batch.queries, 'q');
  if (PageTable pages = problem.pages) {
    batch.key_lengths =
        reader.read(batch.key_lengths, {batch.size() + (batch.has_key_offsets ? 1 : 0)});
    pages.ids =
        reader.read(pages.ids, {batch.size(), pages.page_size.quotient_up(batch.keys.tokens)});
    check_pages(batch, pages, problem.band);
  } else {
    batch.keys.values = reader.read(batch.keys.values, {batch.size() + 1});
    check_offsets(batch.keys, 'k');
  }
}

void check_indices(const WriteProblem& problem, Device device, const Context& context) {
  HostReader reader(device, context);
  if (!reader.may_read()) return;
  const View<1> slots = reader.read(problem.slots, {problem.tokens});
  for (int token = 0; token < problem.tokens; ++token) {
    require(slots.load_index(token) < problem.slot_count, "slots[", token, "] is ",
            slots.load_index(token), "; it must be under the cache's ", problem.slot_count,
            " slots, or negative");
  }
}

void check_indices(const vocab::Problem& problem, Device device, const Context& context) {
  HostReader reader(device, context);
  if (problem.positions == 0 || !reader.may_read()) return;

  Rows targets = problem.targets;
  View<Dims::kMaxRank> view{targets.first.data, {}, targets.first.dtype};
  std::array<int, Dims::kMaxRank> shape{};
  for (int axis = 0; axis < Dims::kMaxRank; ++axis) {
    view.stride_bytes[axis] = targets.stride_bytes[axis];
    shape[axis] = std::max(targets.sizes[axis], 1);
  }
  targets.first.data = reader.read(view, shape).data;

  for (int position = 0; position < problem.positions; ++position) {
    const int64_t id = targets[position].load_index();
    require((0 <= id && id < problem.vocab_size) || id == problem.ignore_index, "targets holds ",
            id, ", at position ", position, "; a target must be from 0 to ", problem.vocab_size - 1,
            ", or ignore_index, which is ", problem.ignore_index);
  }
}

}  // namespace softfuse
