// Each operator gives the same bits on one thread and on several. ThreadSanitizer relies on these.
#include <gtest/gtest.h>

#include <deque>
#include <numeric>
#include <vector>

#include "base/element.h"
#include "helpers/random.h"
#include "softfuse/softfuse.h"

namespace softfuse {
namespace {

using Buffers = std::deque<std::vector<std::byte>>;

// Owns a call's tensors.
class Arena {
 public:
  explicit Arena(int threads) : threads_(threads) {}

  Tensor zeros(DType dtype, const Dims& shape) {
    const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    return Tensor::contiguous(buffers_.emplace_back(count * size_of(dtype)).data(), dtype, shape);
  }

  Tensor noise(const Dims& shape) {
    return filled<BFloat16>(DType::kBFloat16, shape, [&](size_t /*index*/) {
      return BFloat16(static_cast<float>(random_.between(-99, 99)) / 50);
    });
  }

  template <class Value>
  Tensor indices(const Dims& shape, Value value) {
    return filled<int>(DType::kInt32, shape, value);
  }

  Context context(size_t bytes) {
    scratch_.resize(bytes);
    return {.workspace = scratch_.data(), .workspace_bytes = bytes, .threads = threads_};
  }

  const Buffers& buffers() const { return buffers_; }

 private:
  template <class Element, class Value>
  Tensor filled(DType dtype, const Dims& shape, Value value) {
    const Tensor tensor = zeros(dtype, shape);
    for (size_t i = 0; i < buffers_.back().size() / sizeof(Element); ++i) {
      static_cast<Element*>(tensor.data)[i] = static_cast<Element>(value(i));
    }
    return tensor;
  }

  int threads_;
  Random random_{6};
  Buffers buffers_;
  std::vector<std::byte> scratch_;
};

void expect_threads_to_agree(void (*call)(Arena&)) {
  Arena alone(1);
  Arena together(4);
  call(alone);
  call(together);
  EXPECT_TRUE(alone.buffers() == together.buffers());
}

TEST(Threads, AttentionAndItsGradients) {
  expect_threads_to_agree([](Arena& arena) {
    const Dims queries{7, 150, 8, 24};
    const Dims keys{7, 170, 2, 24};
    const AttentionInputs inputs{.q = arena.noise(queries),
                                 .k = arena.noise(keys),
                                 .v = arena.noise(keys),
                                 .causal = true,
                                 .sinks = arena.noise({8}),
                                 .bias = arena.noise({150, 170})};
    const Tensor out = arena.zeros(DType::kBFloat16, queries);
    const Tensor lse = arena.zeros(DType::kFloat32, {7, 8, 150});
    attention(inputs, {out, lse}, arena.context(workspace_bytes(inputs)));

    const AttentionBackwardInputs all{inputs, out, lse, arena.noise(queries), {}, true, true};
    attention_backward(all,
                       {arena.noise(queries), arena.noise(keys), arena.noise(keys),
                        arena.noise({8}), arena.noise({150, 170})},
                       arena.context(workspace_bytes(all)));
  });
}

TEST(Threads, OneLongDecodeAfterAWrite) {
  expect_threads_to_agree([](Arena& arena) {
    const Dims cache{250, 16, 1, 64};
    const Dims tokens{4000, 1, 64};
    const auto in_order = [](size_t index) { return index; };
    const PagedAttentionInputs inputs{
        arena.noise({1, 8, 64}),      arena.noise(cache),
        arena.noise(cache),           arena.indices({1, 250}, in_order),
        arena.indices({2}, in_order), arena.indices({1}, [](size_t) { return 4000; })};
    write_kv_cache({arena.noise(tokens), arena.noise(tokens), inputs.k_cache, inputs.v_cache,
                    arena.indices({4000}, in_order)},
                   arena.context(0));
    paged_attention(inputs, {arena.noise({1, 8, 64})}, arena.context(workspace_bytes(inputs)));
  });
}

TEST(Threads, TheFilteredLoss) {
  expect_threads_to_agree([](Arena& arena) {
    LossInputs inputs{arena.noise({600, 72}), arena.noise({1500, 72}),
                      arena.indices({600}, [](size_t index) { return 2 * index; })};
    inputs.filter_eps = 0.01;
    inputs.gradients = {.hidden = true, .weight = true};
    const Tensor loss = arena.zeros(DType::kFloat32, {});
    const Tensor saved =
        arena.zeros(DType::kUInt8, {static_cast<int64_t>(memory_for(inputs).saved_bytes)});
    const Context context = arena.context(workspace_bytes(inputs));
    linear_cross_entropy(inputs, {loss, saved}, context);
    linear_cross_entropy_backward(inputs, {saved, loss},
                                  {arena.noise({600, 72}), arena.noise({1500, 72})}, context);
  });
}

}  // namespace
}  // namespace softfuse
