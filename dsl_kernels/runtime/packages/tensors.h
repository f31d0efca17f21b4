// Tensors through PyTorch's stable C interface, which is all that a model's library may count on.
#pragma once

#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <algorithm>
#include <span>
#include <vector>

// A PyTorch without CUDA lacks this.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace dsl_kernels {

using Owned = torch::aot_inductor::RAIIAtenTensorHandle;
using Numbers = std::vector<int64_t>;
using Code = int32_t (*)();  // gives PyTorch's number for a dtype or a type of device

// The layout and dtype that the program recorded for a result. The layout is dense.
struct Form {
  Numbers dim_order;  // outermost first
  Code dtype;
};

template <typename Value, typename Subject>
Value get(AOTITorchError (*getter)(Subject, Value*), Subject subject) {
  Value value;
  AOTI_TORCH_ERROR_CODE_CHECK(getter(subject, &value));
  return value;
}

inline std::span<const int64_t> sizes_of(AtenTensorHandle tensor) {
  return {get(aoti_torch_get_sizes, tensor), size_t(get(aoti_torch_get_dim, tensor))};
}

inline Owned empty(AtenTensorHandle beside, std::span<const int64_t> sizes, const int64_t* strides,
                   int32_t dtype) {
  AtenTensorHandle tensor;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      sizes.size(), sizes.data(), strides, dtype, get(aoti_torch_get_device_type, beside),
      get(aoti_torch_get_device_index, beside), &tensor));
  return tensor;
}

// The tensor in the recorded layout and dtype, copied if necessary. Stock's result may differ: its
// layout depends on the sizes, and under a caller's autocast its dtype can change too.
inline Owned in_form(Owned tensor, const Form& form) {
  const auto sizes = sizes_of(tensor);
  const int64_t* const given = get(aoti_torch_get_strides, tensor.get());
  Numbers strides(sizes.size());
  bool needs_copy = get(aoti_torch_get_dtype, tensor.get()) != form.dtype();
  int64_t stride = 1;
  for (auto dim = form.dim_order.rbegin(); dim != form.dim_order.rend(); ++dim) {
    strides[*dim] = stride;
    needs_copy |= sizes[*dim] > 1 && given[*dim] != stride;
    stride *= std::max<int64_t>(sizes[*dim], 1);
  }
  if (needs_copy) {
    Owned copy = empty(tensor, sizes, strides.data(), form.dtype());
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, /*non_blocking=*/0));
    return copy;
  }
  if (std::equal(strides.begin(), strides.end(), given)) return tensor;
  AtenTensorHandle view;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
      tensor, sizes.size(), sizes.data(), strides.data(), /*offset_increment=*/0, &view));
  return view;
}

}  // namespace dsl_kernels
