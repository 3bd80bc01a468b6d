#include "ops/attention/mask/checks.h"

#include <utility>

namespace softfuse {
namespace {

static_assert(BlockTable::kSide == BlockMask::kSide && BlockTable::kWords == BlockMask::kWords);

int add_table(const BlockTable& table, Mask& mask) {
  int index = mask.table_count++;
  mask.varies_with_head |= table.states.stride_bytes[1] != 0;
  mask.tables[index] = table;
  if (index > 0 && table.block_keys.value() < mask.tables[0].block_keys.value()) {
    std::swap(mask.tables[0], mask.tables[index--]);
  }
  return index;
}

int check_block_side(const char* name, int64_t side) {
  require(side >= 1, "the mask's ", name, " is ", side, "; it must be at least 1");
  return saturate(side);
}

void check_bits(const Argument& bits, const Argument& q, BlockTable& table) {
  bits.has_type({DType::kInt64}).is_beside(q).has_rank(2, "[n, 68]");
  const int count = bits.count(0, "block count");
  bits.has_shape({count, BlockMask::kWords}, "[n, 68]");
  if (count == 0) return;
  require(bits->strides[1] == 1 && (count == 1 || bits->strides[0] == BlockMask::kWords) &&
              reinterpret_cast<uintptr_t>(bits->data) % sizeof(uint64_t) == 0,
          "the mask's bits must be contiguous and aligned");
  require(table.block_queries.value() == BlockMask::kSide &&
              table.block_keys.value() == BlockMask::kSide && table.states.dtype == DType::kInt32,
          "a mask with bits must have int32 blocks of ", BlockMask::kSide, " x ", BlockMask::kSide);
  table.bits = static_cast<const uint64_t*>(bits->data);
  table.last_state += count;
}

}  // namespace

void check_key_spans(const Argument& spans, const Argument& q, AttentionProblem& problem) {
  const Batch& batch = problem.batch;
  const char* axes = batch.is_packed() ? "[Tq, n, 2]" : "[B or 1, Sq, n, 2]";
  spans.has_type(kIndexTypes).is_beside(q).has_rank(q.rank(), axes);
  const int count = spans.count(-2, "count of spans", 1, kMaxSpans);
  const int queries = batch.queries.tokens;
  spans.has_shape(batch.is_packed()
                      ? Dims{queries, count, 2}
                      : Dims{spans->shape[0] == 1 ? 1 : batch.size(), queries, count, 2},
                  axes);
  problem.mask.spans = {spans.view<4>(), count};
}

void check_block_mask(const BlockMask& mask, const Argument& q, AttentionProblem& problem) {
  constexpr const char* kAxes = "[B or 1, Hq or 1, block rows, block columns]";
  const Batch& batch = problem.batch;
  require(!batch.is_packed(), "mask is given with cu_seqlens_q; it is for the dense form only");
  BlockTable table;
  table.block_queries = Divisor(check_block_side("block_queries", mask.block_queries));
  table.block_keys = Divisor(check_block_side("block_keys", mask.block_keys));
  const Argument blocks("mask", mask.blocks);
  blocks.has_type({DType::kBool, DType::kInt32}).is_beside(q).has_rank(4, kAxes);
  blocks.has_shape(
      {blocks->shape[0] == 1 ? 1 : batch.size(), blocks->shape[1] == 1 ? 1 : problem.heads,
       table.block_queries.quotient_up(batch.queries.tokens),
       table.block_keys.quotient_up(batch.keys.tokens)},
      kAxes);
  table.states = blocks.view<4>();
  if (mask.bits) check_bits(Argument("the mask's bits", *mask.bits), q, table);
  if (!blocks.is_empty()) add_table(table, problem.mask);
}

MaskPacking packing_of(const Argument& keep) {
  MaskPacking packing{keep.view<4>(), {1, 1, 1, 1}, nullptr, nullptr};
  double blocks = 1;
  for (int axis = 1; axis <= keep.rank(); ++axis) {
    const int size = packing.shape[4 - axis] = keep.count(-axis, "size");
    blocks *= axis <= 2 ? ceil_div(size, BlockMask::kSide) : size;
  }
  require(blocks <= INT32_MAX - 2, keep.name(), " has ", blocks, " blocks; the limit is ",
          INT32_MAX - 2);
  return packing;
}

int add_table(const MaskPacking& packing, Mask& mask) {
  BlockTable table;
  table.block_queries = table.block_keys = Divisor(BlockMask::kSide);
  table.last_state += packing.items();
  table.ignores_queries = packing.shape[2] == 1;
  table.states.dtype = DType::kInt32;
  int64_t stride_bytes = sizeof(uint32_t);
  for (int axis = 3; axis >= 0; --axis) {
    const int size = axis >= 2 ? packing.blocks(axis) : packing.shape[axis];
    table.states.stride_bytes[axis] = size > 1 ? stride_bytes : 0;
    stride_bytes *= size;
  }
  return add_table(table, mask);
}

}  // namespace softfuse
