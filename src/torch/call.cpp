#include "call.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace softfuse::binding {
namespace {

// In the order of `DType`.
const std::array kTypes = {
    aoti_torch_dtype_bool(),           aoti_torch_dtype_uint8(),       aoti_torch_dtype_int8(),
    aoti_torch_dtype_int16(),          aoti_torch_dtype_int32(),       aoti_torch_dtype_int64(),
    aoti_torch_dtype_float8_e4m3fn(),  aoti_torch_dtype_float8_e5m2(), aoti_torch_dtype_float16(),
    aoti_torch_dtype_bfloat16(),       aoti_torch_dtype_float32(),     aoti_torch_dtype_float64(),
    aoti_torch_dtype_float8_e4m3fnuz()};
static_assert(std::tuple_size_v<decltype(kTypes)> == static_cast<size_t>(DType::kOther));

int32_t torch_type_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)); }

int64_t bytes_of(DType dtype) {
  return static_cast<int64_t>(aoti_torch_dtype_element_size(torch_type_of(dtype)));
}

TorchTensor allocate(const Tensor& layout) {
  const bool on_cpu = layout.device.kind == Device::Kind::kCpu;
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      layout.shape.rank(), layout.shape.begin(), layout.strides.begin(),
      torch_type_of(layout.dtype),
      on_cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(), layout.device.index,
      &handle);
  if (status == AOTI_TORCH_SUCCESS) return TorchTensor(handle);
  // PyTorch's own error does not cross its stable interface.
  int64_t bytes = bytes_of(layout.dtype);
  for (const int64_t size : layout.shape) bytes *= size;
  throw std::runtime_error(std::string(on_cpu ? kNoCpuMemory : kNoGpuMemory) +
                           " PyTorch refused a tensor of " + std::to_string(bytes) + " bytes");
}

// Looked up at the first GPU call, since a CPU-only PyTorch lacks that library.
void* current_stream(int device) {
  static const auto query = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(
      dlsym(dlopen(SOFTFUSE_TORCH_GPU_LIBRARY, RTLD_LAZY | RTLD_NOLOAD),
            "aoti_torch_get_current_cuda_stream"));
  STD_TORCH_CHECK(query != nullptr,
                  "softfuse: this PyTorch lacks " SOFTFUSE_TORCH_GPU_LIBRARY
                  "; SOFTFUSE_HIP must be on for a ROCm PyTorch, and off for any other");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(query(device, &stream));
  return stream;
}

void run_on_torch_threads(int count, const std::function<void()>& worker) {
  torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) worker();
  });
}

}  // namespace

Tensor reordered(Tensor tensor, Axes axes) {
  if (axes == Axes::kHeadsFirst && tensor.shape.rank() == 4) {
    std::swap(tensor.shape[1], tensor.shape[2]);
    std::swap(tensor.strides[1], tensor.strides[2]);
  }
  return tensor;
}

Tensor part_of(const Tensor& stacked, int part, int parts) {
  if (stacked.dtype == DType::kOther) return stacked;  // To be refused for its type.
  if (stacked.shape.rank() < 3 || stacked.shape[-3] != parts) return {};
  const auto without_axis = [](Dims dims) {
    dims[-3] = dims[-2];
    dims[-2] = dims[-1];
    return Dims(std::span(dims.begin(), dims.end() - 1));
  };
  auto* const first = static_cast<std::byte*>(stacked.data);
  return {first ? first + part * stacked.strides[-3] * bytes_of(stacked.dtype) : nullptr,
          stacked.dtype, without_axis(stacked.shape), without_axis(stacked.strides),
          stacked.device};
}

Tensor view_of(const TorchTensor& tensor, const char* name, std::string& complaint) {
  const auto refuse = [&](const std::string& why) {
    if (complaint.empty()) complaint = "softfuse: " + (name + why);
    return Tensor{};
  };
  if (!tensor.defined()) return refuse(" is None; it must be a tensor");
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
  const bool is_meta = device_type == aoti_torch_device_type_meta();
  const bool on_cpu = device_type == aoti_torch_device_type_cpu();
  if (!on_cpu && !is_meta && !tensor.is_cuda())
    return refuse(" must be on the CPU or on a CUDA device");
  const auto rank = static_cast<size_t>(tensor.dim());
  if (rank > Dims::kMaxRank) {
    return refuse(" has " + std::to_string(rank) + " axes; no argument has more than " +
                  std::to_string(Dims::kMaxRank));
  }
  int32_t torch_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &torch_type));
  return {
      tensor.data_ptr(), static_cast<DType>(std::ranges::find(kTypes, torch_type) - kTypes.begin()),
      Dims(std::span(tensor.sizes().data(), rank)), Dims(std::span(tensor.strides().data(), rank)),
      on_cpu ? Device::cpu() : Device::cuda(is_meta ? -1 : tensor.get_device_index())};
}

Tensor Call::add_result(const Dims& shape, DType dtype, Device device) {
  Tensor result = Tensor::contiguous(nullptr, dtype, shape, device);
  result.data = pending_results_.emplace_back(allocate(result)).data_ptr();
  return result;
}

Tensor Call::add_result_like(const Tensor& like, int64_t head_dim, Axes axes) {
  Tensor result = like;
  result.shape[-1] = head_dim;
  result.dtype = result_type(like.dtype, like.dtype);
  if (axes == Axes::kTokensFirst || like.shape.rank() != 4) {
    return add_result(result.shape, result.dtype, like.device);
  }
  // Innermost first, and a broadcast axis last. python/softfuse/_results.py does the same.
  std::array order{1, 2, 0};
  std::ranges::stable_sort(order, {}, [&](int axis) {
    return like.strides[axis] == 0 ? INT64_MAX : like.strides[axis];
  });
  int64_t stride = std::max<int64_t>(head_dim, 1);
  result.strides[3] = 1;
  for (const int axis : order) {
    result.strides[axis] = stride;
    stride *= std::max<int64_t>(result.shape[axis], 1);
  }
  result.data = pending_results_.emplace_back(allocate(reordered(result, axes))).data_ptr();
  return result;
}

std::optional<Tensor> Call::add_optional_lse(bool is_wanted, const Tensor& q) {
  if (is_wanted) return add_result(lse_shape(q), DType::kFloat32, q.device);
  return add_none();
}

std::optional<Tensor> Call::add_none() {
  pending_results_.emplace_back();
  return std::nullopt;
}

Context Call::context(Device device, size_t scratch_bytes) {
  Context context{.workspace_bytes = scratch_bytes};
  if (scratch_bytes > 0) {
    const Dims shape{static_cast<int64_t>(scratch_bytes)};
    const Tensor layout = Tensor::contiguous(nullptr, DType::kUInt8, shape, device);
    context.workspace = scratch_.emplace(allocate(layout)).data_ptr();
  }
  if (device.kind == Device::Kind::kCuda) {
    context.stream = current_stream(device.index);
  } else {
    context.threads = static_cast<int>(torch::stable::get_num_threads());
    context.thread_pool = run_on_torch_threads;
  }
  return context;
}

void Call::give(const Explanation& explanation) {
  give(std::string(name(explanation.backend)));
  give(explanation.kernel);
  give(static_cast<int64_t>(explanation.workspace_bytes));
  give(explanation.reason);
}

}  // namespace softfuse::binding

STABLE_TORCH_LIBRARY(softfuse, library) {
  library.def("built_with_cuda() -> bool");
  library.def("built_for_gpus() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(softfuse, CompositeExplicitAutograd, library) {
  library.impl("built_with_cuda", TORCH_BOX(&softfuse::built_with_cuda));
  library.impl("built_for_gpus",
               [](StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
                 softfuse::binding::Call(stack).give(std::string(softfuse::built_for_gpus()));
               });
}
