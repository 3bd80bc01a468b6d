#include <cstdlib>
#include <string_view>

#include "api/index_checks.h"

#include "api/registry.h"
#include "arch/cuda/device.h"
#include "ops/attention/offset_faults.h"

namespace softfuse {
namespace {

// Lets the host read index tensors, to raise on values that a GPU kernel would turn into NaN.
class HostReader {
 public:
  HostReader(Device device, const Context& context) : device_(device), context_(context) {}

  // Always on the CPU. On a GPU reading has to wait for the stream, so it is allowed only when
  // SOFTFUSE_CHECK=1 and no graph is being captured.
  bool may_read() const {
    if constexpr (kWithCuda) {
      if (device_.kind == Device::Kind::kCpu) return true;
      const char* setting = std::getenv("SOFTFUSE_CHECK");
      return setting != nullptr && std::string_view(setting) == "1" &&
             !cuda::is_capturing(device_, context_.stream);
    }
    return true;
  }

  // The view that it returns lasts as long as the reader.
  template <int kRank>
  View<kRank> read(View<kRank> view, const std::array<int, size_t{kRank}>& shape) {
    int64_t first = 0;
    int64_t end = size_of(view.dtype);
    for (int axis = 0; axis < kRank; ++axis) {
      if (shape[axis] == 0 || device_.kind == Device::Kind::kCpu) return view;
      const int64_t reach = view.stride_bytes[axis] * (shape[axis] - 1);
      (reach < 0 ? first : end) += reach;
    }
    if constexpr (kWithCuda) {
      copies_.push_back(cuda::download(view.data + first, end - first, device_, context_.stream));
      view.data = copies_.back().data() - first;
    }
    return view;
  }

  Rows read(Rows rows, int width) {
    View<Dims::kMaxRank + 1> view{rows.first.data, {rows.first.stride_bytes[0]}, rows.first.dtype};
    std::array<int, Dims::kMaxRank + 1> shape{width};
    for (int axis = 0; axis < Dims::kMaxRank; ++axis) {
      view.stride_bytes[axis + 1] = rows.stride_bytes[axis];
      shape[axis + 1] = std::max(rows.sizes[axis], 1);
    }
    rows.first.data = read(view, shape).data;
    return rows;
  }

 private:
  Device device_;
  const Context& context_;
  std::vector<std::vector<std::byte>> copies_;
};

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

void check_lengths(const Batch& batch) {
  for (int i = 0; i < batch.size(); ++i) {
    const int64_t length = batch.key_length(i);
    require(batch.keys.in_range(length), "sequence ", i, " has ", length,
            " keys, its new tokens included; it must have from 0 to ", batch.keys.tokens,
            ", which its pages hold");
    check_max(length, batch.keys, 'k', i);
  }
}

void check_pages(const Batch& batch, const PageTable& pages, const Mask& mask) {
  for (int i = 0; i < batch.size(); ++i) {
    const Sequence sequence = sequence_of(batch, i, {});
    const int length = sequence.keys.size();
    if (sequence.queries.size() == 0 || length == 0) continue;
    for (int entry = pages.page_size.quotient(mask.band.first_live_key(sequence));
         entry <= (length - 1) / pages.page_size.value(); ++entry) {
      const int64_t page = pages.ids.load_index(i, entry);
      require(0 <= page && page < pages.page_count, "block_table[", i, ", ", entry, "] is ", page,
              "; it must be one of the cache's ", pages.page_count, " pages");
    }
  }
}

void check_ids(const vocab::Problem& problem, const Rows& ids) {
  for (int position = 0; position < problem.positions; ++position) {
    for (int place = 0; place < problem.id_count; ++place) {
      const int64_t id = ids[position].load_index(place);
      require(id < problem.vocab_size, "ids holds ", id, ", at position ", position,
              "; an id must be under the vocabulary's ", problem.vocab_size, ", or negative");
    }
  }
}

}  // namespace

void check_indices(const AttentionProblem& problem, Device device, const Context& context,
                   bool reads_every_page) {
  HostReader reader(device, context);
  if (!problem.batch.is_packed() || !reader.may_read()) return;

  Batch batch = problem.batch;
  batch.queries.values = reader.read(batch.queries.values, {batch.size() + 1});
  check_offsets(batch.queries, 'q');
  if (PageTable pages = problem.pages) {
    batch.key_lengths =
        reader.read(batch.key_lengths, {batch.size() + (batch.has_key_offsets ? 1 : 0)});
    check_lengths(batch);
    if (!reads_every_page) return;
    pages.ids =
        reader.read(pages.ids, {batch.size(), pages.page_size.quotient_up(batch.keys.tokens)});
    check_pages(batch, pages, problem.mask);
  } else {
    batch.keys.values = reader.read(batch.keys.values, {batch.size() + 1});
    check_offsets(batch.keys, 'k');
  }
}

void check_named_pages(const AttentionProblem& decodes, Device device, const Context& context) {
  HostReader reader(device, context);
  if (!reader.may_read()) return;
  const int tokens = decodes.batch.size();
  const View<1> lengths = reader.read(decodes.batch.key_lengths, {tokens});
  const View<2> places = reader.read(decodes.pages.ids, {tokens, decodes.batch.keys.tokens});
  for (int token = 0; token < tokens; ++token) {
    for (int key = 0; key < lengths.load<int>(token); ++key) {
      require(places.load<KeyPlace>(token, key).page != kNoPage, "key_indices[", token,
              "] names a key whose entry in block_table is not one of the cache's ",
              decodes.pages.page_count, " pages");
    }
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
  if (problem.positions == 0 || problem.has_teacher() || !reader.may_read()) return;
  if (problem.has_ids()) return check_ids(problem, reader.read(problem.ids, problem.id_count));

  const Rows targets = reader.read(problem.targets, 1);

  for (int position = 0; position < problem.positions; ++position) {
    const int64_t id = targets[position].load_index();
    require((0 <= id && id < problem.vocab_size) || id == problem.ignore_index, "targets holds ",
            id, ", at position ", position, "; a target must be from 0 to ", problem.vocab_size - 1,
            ", or ignore_index, which is ", problem.ignore_index);
  }
}

}  // namespace softfuse
