// What must hold before a kernel writes to a caller's tensor. `records/writing.py` has the whole
// rule. This takes only the plain cases, and leaves the others to Python.
#pragma once

#include <ATen/core/Tensor.h>

#include "signature.h"

namespace dsl_kernels {

// The addresses from a tensor's first element to the end of its last.
struct Extent {
  const char *start, *end;

  explicit Extent(const at::Tensor& tensor)
      : start(static_cast<const char*>(tensor.const_data_ptr())), end(start) {
    if (!tensor.numel()) return;
    int64_t last = 0;
    for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
    end += (last + 1) * tensor.element_size();
  }

  bool meets(const Extent& other) const { return start < other.end && other.start < end; }
};

inline bool has_layout(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  if (tensor.sizes() != sizes) return false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && tensor.stride(i) != strides[i]) return false;
  }
  return true;
}

// Prepares an input for a result, and returns whether the kernel can write there.
inline bool make_ready(
    const Inputs& inputs,
    size_t place,
    int64_t may_be,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  const at::Tensor& out = *inputs[place];
  if (!out.numel() && out.sizes() != sizes) out.resize_(sizes).as_strided_(sizes, strides);
  if (!has_layout(out, sizes, strides)) return false;
  out.mutable_data_ptr();  // A copy-on-write tensor gets memory of its own here.
  const Extent written(out);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Extent read(*inputs[i]);
    if (i == place || !written.meets(read)) continue;
    const bool is_same = read.start == written.start && has_layout(*inputs[i], sizes, strides);
    if (!(may_be >> i & 1 && is_same)) return false;
  }
  if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
    out.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace dsl_kernels
